"""Whether a folder's files are still the ones that were written."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from expspec.core.findings import Finding
from expspec.core.hashing import sha256_file
from expspec.core.rules import Rule
from expspec.core.text import count, decode, listed, shown
from expspec.weights.stream import in_threads

UNCHANGED = Rule(
    "files-unchanged",
    reason="A verdict is about the files that the run wrote. One that was edited or replaced since is something else.",
    fix="Restore the files from a copy, or keep changed versions in another folder.",
)

SUMS = "SHA256SUMS"

_LINE = re.compile(
    r"(?P<digest>[0-9a-fA-F]{64}) [ *]?(?P<name>.+)|SHA256 \((?P<bsd_name>.+)\) = (?P<bsd_digest>[0-9a-fA-F]{64})"
)
_WEIGHTS = ("*.safetensors", "*.safetensors.index.json", "adapter_config.json")


def check_export(folder: Path, files: Mapping[str, str | None], source: str = "the run") -> list[Finding]:
    """Hold `folder` to {relative name: sha256}. An added file matters only where a loader could take it for weights.

    A file that is listed without a hash only has to be there.
    """
    if outside := [name for name in files if not _lies_inside(name)]:
        return [UNCHANGED.fail(f"{outside[0]!r}, listed by {source}, is not a file of the folder.", file=shown(folder))]
    present = [name for name in files if (folder / name).is_file()]
    hashed = [name for name in present if files[name] is not None]
    findings = [
        UNCHANGED.fail(
            f"{name} was changed after {source} recorded its hash.",
            file=shown(folder / name),
            expected=files[name],
            observed=digest,
        )
        for name, digest in zip(hashed, _hashes(folder, hashed), strict=True)
        if digest != files[name]
    ]
    if missing := sorted(set(files) - set(present)):
        findings.append(
            UNCHANGED.fail(f"Listed by {source} but missing: {listed(missing, 'and', 4)}.", file=shown(folder))
        )
    weights = {file.name for pattern in _WEIGHTS for file in folder.glob(pattern) if not file.name.startswith(".")}
    if added := sorted(weights - set(files)):
        findings.append(
            UNCHANGED.fail(f"Weights that {source} does not list: {listed(added, 'and', 4)}.", file=shown(folder))
        )
    return findings or [UNCHANGED.ok(f"{count(len(hashed), 'file')} match the hashes recorded by {source}.")]


def check_sums(folder: Path) -> list[Finding]:
    """Hold a folder to its SHA256SUMS, where it has one."""
    path = folder / SUMS
    if not path.is_file():
        return []
    try:
        lines = decode(path.read_bytes()).split("\n")
    except UnicodeDecodeError:
        return [UNCHANGED.fail(f"{SUMS} is not text.", file=shown(path))]
    files = {}
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith("#"):
            continue
        entry = _LINE.fullmatch(line.strip())
        if entry is None:
            return [UNCHANGED.fail("The line is not a SHA-256 hash and a file name.", file=shown(path), line=number)]
        name = str(PurePosixPath(entry["name"] or entry["bsd_name"]))
        if name != SUMS:
            files[name] = (entry["digest"] or entry["bsd_digest"]).lower()
    return check_export(folder, files, SUMS)


def write_sums(folder: Path) -> None:
    """List every file of the folder, in the form that `sha256sum --check` reads."""
    names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    lines = (f"{digest}  {name}\n" for name, digest in zip(names, _hashes(folder, names), strict=True))
    (folder / SUMS).write_text("".join(lines), encoding="utf-8")


def _hashes(folder: Path, names: list[str]) -> list[str]:
    sizes = [(folder / name).stat().st_size for name in names]
    return in_threads(lambda name: sha256_file(folder / name), names, sizes)


def _lies_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and all(len(part) <= 255 for part in path.parts)
