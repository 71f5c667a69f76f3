"""Checking a folder's files against their recorded SHA-256 hashes."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from expspec.core.findings import Finding
from expspec.core.hashing import files_below, sha256_file
from expspec.core.rules import Rule
from expspec.core.text import decode, display_path, join_words, pluralize
from expspec.weights.stream import in_threads

UNCHANGED = Rule(
    "files-unchanged",
    reason="A verdict applies to the files that the run wrote, not to files that were edited or replaced since.",
    fix="Restore the files from a copy, or keep changed versions in another folder.",
)

SUMS = "SHA256SUMS"

_LINE = re.compile(
    r"(?P<digest>[0-9a-fA-F]{64}) [ *]?(?P<name>.+)|SHA256 \((?P<bsd_name>.+)\) = (?P<bsd_digest>[0-9a-fA-F]{64})"
)
_WEIGHTS = ("*.safetensors", "*.safetensors.index.json", "adapter_config.json")
_LOADED = re.compile(
    r"[^/]*(config\.json|\.(jinja|py|bin|pt|pth|gguf|model|tiktoken|index\.json))|additional_chat_templates/.*"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|tekken)\.json|(merges|vocab)\.txt"
)
_NOTES = re.compile(rf"README\.md|(LICEN[CS]E|NOTICE)(\.\w+)?|{SUMS}")


def check_export(
    folder: Path, files: Mapping[str, str | None], source: str = "the run", *, is_whole_list: bool = False
) -> list[Finding]:
    """Check `folder` against {relative name: sha256}. A file that is listed without a hash only has to be there.

    Added weights always fail. With `is_whole_list`, so does any added file that a loader reads, and others warn.
    """
    if outside := [name for name in files if not _is_inside(name)]:
        return [
            UNCHANGED.fail(
                f"{outside[0]!r}, listed by {source}, is not a file of the folder.", file=display_path(folder)
            )
        ]
    present = [name for name in files if (folder / name).is_file()]
    hashed = [name for name in present if files[name] is not None]
    findings = [
        UNCHANGED.fail(
            f"{name} was changed after {source} recorded its hash.",
            file=display_path(folder / name),
            expected=files[name],
            observed=digest,
        )
        for name, digest in zip(hashed, _hashes(folder, hashed), strict=True)
        if digest != files[name]
    ]
    if missing := sorted(set(files) - set(present)):
        findings.append(
            UNCHANGED.fail(
                f"Listed by {source} but missing: {join_words(missing, 'and', 4)}.", file=display_path(folder)
            )
        )
    weights = {file.name for pattern in _WEIGHTS for file in folder.glob(pattern) if not file.name.startswith(".")}
    if added := sorted(weights - set(files)):
        findings.append(
            UNCHANGED.fail(
                f"Weights that {source} does not list: {join_words(added, 'and', 4)}.", file=display_path(folder)
            )
        )
    if is_whole_list and folder.is_dir():
        added = [name for name in files_below(folder) if name not in {*files, *weights} and not _NOTES.fullmatch(name)]
        if loaded := [name for name in added if _LOADED.fullmatch(name)]:
            message = (
                f"Added after {source} saved the model, and read when it is loaded: {join_words(loaded, 'and', 4)}."
            )
            findings.append(UNCHANGED.fail(message, file=display_path(folder)))
        elif added:
            message = (
                f"Added after {source} saved the model, and not covered by the verdict: {join_words(added, 'and', 4)}."
            )
            findings.append(
                UNCHANGED.warn(message, fix="Keep other files beside this folder.", file=display_path(folder))
            )
    return findings or [UNCHANGED.ok(f"{pluralize(len(hashed), 'file')} match the hashes recorded by {source}.")]


def check_sums(folder: Path) -> list[Finding]:
    """Check a folder against its SHA256SUMS, if it has one."""
    path = folder / SUMS
    if not path.is_file():
        return []
    try:
        lines = decode(path.read_bytes()).split("\n")
    except UnicodeDecodeError:
        return [UNCHANGED.fail(f"{SUMS} is not text.", file=display_path(path))]
    files = {}
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith("#"):
            continue
        entry = _LINE.fullmatch(line.strip())
        if entry is None:
            return [
                UNCHANGED.fail("The line is not a SHA-256 hash and a file name.", file=display_path(path), line=number)
            ]
        name = str(PurePosixPath(entry["name"] or entry["bsd_name"]))
        if name != SUMS:
            files[name] = (entry["digest"] or entry["bsd_digest"]).lower()
    return check_export(folder, files, SUMS)


def check_listed(file: Path) -> list[Finding]:
    """Check one file against the SHA256SUMS beside it, if that lists it."""
    sums = file.with_name(SUMS)
    lines = sums.read_text(errors="replace").splitlines() if sums.is_file() else []
    listed_as = [line[:64] for line in lines if line[64:] == f"  {file.name}"]
    if listed_as and listed_as != [sha256_file(file)]:
        return [UNCHANGED.fail(f"{file.name} was changed after {SUMS} recorded its hash.", file=display_path(file))]
    return []


def write_sums(folder: Path) -> None:
    """Write SHA256SUMS for every file of the folder, in the format of `sha256sum`."""
    names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    lines = (f"{digest}  {name}\n" for name, digest in zip(names, _hashes(folder, names), strict=True))
    (folder / SUMS).write_text("".join(lines), encoding="utf-8")


def _hashes(folder: Path, names: list[str]) -> list[str]:
    sizes = [(folder / name).stat().st_size for name in names]
    return in_threads(lambda name: sha256_file(folder / name), names, sizes)


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and all(len(part) <= 255 for part in path.parts)
