"""The software versions that a run's launches recorded, and the differences between two sets of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the event models are slow to import, and `validate` does not need them
    from expspec.record.events import Start
    from expspec.record.reader import Record


@dataclass(frozen=True)
class VersionChange:
    name: str
    before: str
    after: str


def launch_versions(start: "Start") -> dict[str, str]:
    """expspec, Python and each installed package of one launch."""
    versions = {"expspec": start.expspec.version, "python": start.python, **start.packages}
    return {name: version for name, version in versions.items() if version}


def run_versions(record: "Record") -> dict[str, str]:
    """The versions of the launches that trained. If a resume changed one, it reads like `1.19.0, 1.20.0`."""
    seen: dict[str, list[str]] = {}
    for segment in [segment for segment in record.segments if segment.steps] or record.segments[-1:]:
        for name, version in launch_versions(segment.start).items():
            seen.setdefault(name, []).append(version)
    return {name: ", ".join(dict.fromkeys(versions)) for name, versions in seen.items()}


def version_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[VersionChange]:
    """The packages that both sides have, in different versions."""
    return [VersionChange(name, old, after[name]) for name, old in before.items() if after.get(name, old) != old]
