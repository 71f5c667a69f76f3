"""Where a SkyPilot job keeps its run, and what becomes of its machines. The clouds' limits are SkyPilot 0.14's."""

from dataclasses import dataclass
from typing import Literal

from expspec.plan.allocation import allocation
from expspec.spec.model import Spec
from expspec.spec.skypilot import Skypilot

DEFAULT_VOLUME = "expspec"
Feature = Literal["volume", "bucket", "stop", "down", "nodes", "spot"]

_WITH_VOLUMES = ("kubernetes", "runpod")
_LACKING: dict[Feature, str] = {
    "bucket": "hyperbolic runpod seeweb shadeform vast verda yotta",
    "stop": "cudo fluidstack hyperbolic kubernetes lambda primeintellect runpod shadeform slurm ssh verda yotta",
    "down": "hyperbolic primeintellect verda yotta",
    "nodes": "hyperbolic primeintellect runpod seeweb shadeform vast vsphere yotta",
    "spot": "cudo do fluidstack hyperbolic lambda paperspace scp seeweb shadeform slurm vsphere yotta",
}
_ALIASES = {"k8s": "kubernetes", "digitalocean": "do", "*": None, "": None}


@dataclass(frozen=True)
class Machines:
    """`cloud` is None if SkyPilot chooses it. `is_persistent` if the run outlives the machines."""

    site: Skypilot
    cloud: str | None
    volume: str | None
    is_persistent: bool

    def has(self, feature: Feature) -> bool:
        """Whether the cloud has a feature. One that is not named, or not known, is taken to have it."""
        if feature == "volume":
            return self.cloud in (None, *_WITH_VOLUMES)
        if feature == "stop" and self.site.use_spot and self.cloud != "gcp":
            return False
        return self.cloud not in _LACKING[feature].split()

    @property
    def is_managed(self) -> bool:
        """Whether it is launched as a managed job, which recovers from preemption, and deletes its machines."""
        return self.site.use_spot and self.is_persistent

    @property
    def when_done(self) -> Literal["stop", "down", "keep"]:
        if self.is_managed:
            return "down"
        if self.site.when_done:
            return self.site.when_done
        if (self.volume or self.site.bucket) and self.has("down"):
            return "down"
        return "stop" if self.has("stop") else "keep"


def machines_of(spec: Spec) -> Machines:
    target, site = spec.target, spec.target.skypilot or Skypilot()
    named = (site.infra or "").strip().strip("/").partition("/")[0].strip().lower()
    volume = site.volume or (DEFAULT_VOLUME if allocation(spec).nodes > 1 and target.storage is None else None)
    return Machines(site, _ALIASES.get(named, named), volume, bool(volume or site.bucket or target.storage))
