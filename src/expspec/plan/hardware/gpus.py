"""The table of known GPUs, and looking up a spec's GPU."""

import re
from dataclasses import dataclass, replace

from expspec.core.text import closest
from expspec.spec.model import Spec

GIB = 2**30

# Words in product names that do not distinguish the GPUs in the table.
_FILLER = re.compile(r"NVIDIA|TESLA|GEFORCE|GENERATION|PCIE|SXM\d?|HBM\dE?")


@dataclass(frozen=True)
class Gpu:
    """A GPU type. `memory` is the bytes that CUDA can allocate, a little less than the advertised size."""

    name: str
    memory: int
    capability: tuple[int, int]
    skypilot: str
    slurm: str
    reports_as: str

    def matches(self, torch_device_name: str) -> bool:
        """Whether `torch.cuda.get_device_name()` names this GPU. Matches whole words, so an L40S is not an L4."""
        wanted, words = "".join(_words(self.reports_as)), _words(torch_device_name)
        return any("".join(words[i:j]) == wanted for j in range(len(words) + 1) for i in range(j))

    @property
    def capability_text(self) -> str:
        return "{}.{}".format(*self.capability)


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[A-Z0-9]+", name.upper()) if not _FILLER.fullmatch(word)]


def _key(name: str) -> str:
    return "".join(_words(name))


def _gpu(name: str, gib: float, capability: float, *, skypilot: str | None = None, slurm: str | None = None) -> Gpu:
    major, minor = divmod(round(capability * 10), 10)
    plain = re.sub(r"[^\w.-]", "", name)
    return Gpu(name, round(gib * GIB), (major, minor), skypilot or plain, slurm or plain.lower(), name)


# A bare V100 or A100 is the smaller card, as in SkyPilot; a job that asks for it also accepts the larger one.
GPUS = (
    _gpu("T4", 14.6, 7.5),
    _gpu("V100", 15.8, 7.0),
    _gpu("V100-32GB", 31.7, 7.0, slurm="v100"),
    _gpu("A10", 22.0, 8.6),
    _gpu("A10G", 22.0, 8.6),
    _gpu("L4", 22.0, 8.9),
    _gpu("RTX3090", 23.6, 8.6),
    _gpu("RTX4090", 23.6, 8.9),
    _gpu("RTX5090", 31.4, 12.0),
    _gpu("A40", 44.4, 8.6),
    _gpu("A6000", 47.4, 8.6),
    _gpu("L40", 44.4, 8.9),
    _gpu("L40S", 44.4, 8.9),
    _gpu("A100", 39.5, 8.0),
    _gpu("A100-80GB", 79.2, 8.0, slurm="a100"),
    _gpu("H100", 79.2, 9.0),
    _gpu("H100-NVL", 93.1, 9.0, slurm="h100"),
    _gpu("H20", 95.0, 9.0),
    _gpu("H200", 139.8, 9.0),
    _gpu("B200", 178.4, 10.0),
)
_ALIASES = {
    "V10016GB": "V100",
    "A10040GB": "A100",
    "A10080G": "A10080GB",
    "H10080GB": "H100",
    "H200141GB": "H200",
    "RTXA6000": "A6000",
    "3090": "RTX3090",
    "4090": "RTX4090",
    "5090": "RTX5090",
}
_BY_KEY = {_key(gpu.name): gpu for gpu in GPUS}


def gpu_named(name: str) -> Gpu | None:
    """Look up a GPU, ignoring case and spacing. The name that the driver reports also works."""
    key = _key(name)
    return _BY_KEY.get(_ALIASES.get(key, key))


def gpu_of(spec: Spec) -> Gpu | None:
    """The target's GPU, with the overrides in `target.gpu`. None for a CPU or an unknown GPU."""
    name, facts = spec.target.device, spec.target.gpu
    known = gpu_named(name)
    if name == "cpu" or facts is None:
        return known
    gib = facts.memory_gib or (known and known.memory / GIB)
    capability = facts.compute_capability or (known and float(known.capability_text))
    if not gib or not capability:
        return None
    skypilot = facts.skypilot_name or (known.skypilot if known else None)
    slurm = facts.slurm_name or (known.slurm if known else None)
    gpu = _gpu(known.name if known else name, gib, capability, skypilot=skypilot, slurm=slurm)
    return replace(gpu, reports_as=facts.reports_as or gpu.name)


def suggestion(name: str) -> str | None:
    """The known device name that is closest to an unknown one."""
    found = closest(_key(name), [*_BY_KEY, "cpu"])
    return _BY_KEY[found].name if found in _BY_KEY else found
