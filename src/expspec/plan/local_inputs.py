"""The local inputs that a bundle does not carry, and that must reach a cluster some other way."""

import os
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from expspec.core.hashing import files_below
from expspec.sources.inputs import Inputs
from expspec.spec.loader import Contract
from expspec.spec.pins import Source, is_url


def local_sources(contract: Contract) -> dict[str, Source]:
    """The sources that are read from a path or from a clone, by field."""
    sources = ((name, source) for name, source in contract.pinned.items() if isinstance(source, Source))
    return {name: s for name, s in sources if not (s.carried or s.repo or is_url(s.location))}


def is_relative(location: str) -> bool:
    return not location.startswith(("/", "~"))


def relative_inputs(contract: Contract, inputs: Inputs) -> list[str]:
    """The files and folders to copy, relative to the spec. An absolute path refers to the cluster, and is left out."""
    paths = set()
    for name, source in local_sources(contract).items():
        if is_relative(source.location):
            folders = {image.parent for image in inputs.images.get(name, ())} if source.path else set()
            paths |= {source.location, *(os.path.relpath(folder, contract.root) for folder in folders)}
    return sorted(path for path in paths if not any(_contains(str(above), path) for above in _parents(path) & paths))


def uploads(contract: Contract, inputs: Inputs) -> dict[str, Path]:
    """What SkyPilot must upload: the real file or folder for each path relative to the spec.

    Within a folder, SkyPilot leaves out ignored files and does not follow links. Such a folder is taken apart.
    """
    needed, clones = set(), set()
    for name, source in local_sources(contract).items():
        path = contract.local(source.location)
        if source.git:
            clones.add(path)
        elif is_relative(source.location):
            needed |= {
                *inputs.images.get(name, ()),
                *([path / n for n in files_below(path)] if path.is_dir() else [path]),
            }
    found = {}
    for location in relative_inputs(contract, inputs):
        top = contract.local(location)
        inside = [file.relative_to(top) for file in needed if top in file.parents]
        for part in [top] if top in clones else _intact_parts(top, inside):
            found[os.path.normpath(location / part.relative_to(top))] = part.resolve()
    return found


def _intact_parts(path: Path, needed: Collection[Path]) -> Iterator[Path]:
    """The largest parts of `path` whose upload brings every `needed` file, which is relative to it."""
    if not needed or not path.is_dir() or _arrives_whole(path, needed):
        yield path
        return
    below: dict[str, list[Path]] = defaultdict(list)
    for file in needed:
        below[file.parts[0]] += [Path(*file.parts[1:])] if file.parts[1:] else []
    for name in sorted(below):
        yield from _intact_parts(path / name, below[name])


def _arrives_whole(folder: Path, needed: Collection[Path]) -> bool:
    folders = {above for file in needed for above in file.parents}
    entries = {*needed, *folders} - {Path()}
    if any((folder / entry).is_symlink() for entry in entries):
        return False
    has_own_rules = (folder / ".skyignore").is_file()
    for above in folders:  # rsync reads these files in every folder, and not as git does
        rules = folder / above / (".skyignore" if has_own_rules else ".gitignore")
        if rules.is_file() and rules.stat().st_size:
            return False
    return has_own_rules or entries.isdisjoint(_ignored_by_git(folder))


def _ignored_by_git(folder: Path) -> set[Path]:
    """The untracked files and folders that git ignores. A folder that it ignores as a whole is uploaded whole."""
    command = ["git", "-c", "safe.directory=*", "ls-files", "-z", "--others", "--ignored", "--exclude-standard"]
    try:
        listing = subprocess.run([*command, "--directory"], cwd=folder, capture_output=True).stdout
    except OSError:
        return set()
    names = {Path(os.fsdecode(name)) for name in listing.split(b"\0") if name}
    return set() if Path() in names else names


def _parents(path: str) -> set[str]:
    return {str(above) for above in Path(path).parents}


def _contains(folder: str, path: str) -> bool:
    return ".." not in Path(path).relative_to(folder).parts
