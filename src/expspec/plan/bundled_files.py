"""The text files and code that are copied into a bundle: where each goes, and how the job finds it again."""

from dataclasses import dataclass, field
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.hashing import sha256_file
from expspec.core.text import display_path
from expspec.sources.code import facts_of
from expspec.sources.fetch import broken_pin
from expspec.sources.imports import follow
from expspec.sources.inputs import Inputs
from expspec.sources.rules import PIN_HOLDS
from expspec.spec.loader import Contract
from expspec.spec.pins import Function


@dataclass(frozen=True)
class Carried:
    """Paths inside the bundle. `paths` has each field's file, and `tops` the folder with all its dependencies.

    `roots` has each function's import roots; by default its own folder and its entry in `tops`.
    """

    paths: dict[str, str] = field(default_factory=dict)
    tops: dict[str, str] = field(default_factory=dict)
    sha256: dict[str, str] = field(default_factory=dict)
    roots: dict[str, list[str]] = field(default_factory=dict)


def gather(inputs: Inputs) -> tuple[Carried, dict[str, Path]]:
    """Decide which files go into the bundle. Also returns the original path of each."""
    carried = Carried()
    originals: dict[str, Path] = {}
    folders: dict[Path, str] = {}

    tops = [facts.top for facts in inputs.functions.values()] + ([inputs.code_top] if inputs.code_top else [])

    def name_of(path: Path, top: Path) -> str:
        """A file's path in the bundle. Nested code folders stay nested, so that a shared module is imported once."""
        outermost = min((other for other in tops if top.is_relative_to(other)), key=lambda other: len(other.parts))
        folder = folders.setdefault(outermost, f"code-{len(folders) + 1}" if folders else "code")
        return (folder / path.relative_to(outermost)).as_posix()

    def include(top: Path, files: list[Path]) -> str:
        originals.update({name_of(file, top): file for file in files})
        return name_of(top, top)

    for name in inputs.texts:
        carried.paths[name] = f"inputs/{name}{inputs.paths[name].suffix}"
        originals[carried.paths[name]] = inputs.paths[name]
    if inputs.code_top is not None:
        carried.tops["code"] = include(inputs.code_top, inputs.code_files)
    for name, facts in inputs.functions.items():
        carried.tops[name] = include(facts.top, [*facts.files, *facts.data])
        carried.paths[name] = name_of(facts.file, facts.top)
        carried.roots[name] = [name_of(root, facts.top) for root in facts.found.roots]
    carried.sha256.update({name: sha256_file(originals[name]) for name in sorted(originals)})
    return carried, originals


def unpack(carried: Carried, bundle: Path, contract: Contract) -> Inputs:
    """Use the bundle's copies as inputs. Raises RuleViolation if one is missing or changed since compiling."""
    owners = {file: name for name, file in carried.paths.items()}
    for file, expected in carried.sha256.items():
        path, owner = bundle / file, owners.get(file, "code")
        if not path.is_file():
            raise RuleViolation(
                PIN_HOLDS.fail(f"The bundle is missing {display_path(path)}.", fix="Compile it again.", field=owner)
            )
        if (observed := sha256_file(path)) != expected:
            raise RuleViolation(broken_pin(owner, path, expected, observed))
    inputs = Inputs(paths={name: bundle / file for name, file in carried.paths.items()})
    inputs.code_hashes = {bundle / file: expected for file, expected in carried.sha256.items()}
    for name, folder in carried.tops.items():
        top, function = bundle / folder, contract.pinned[name]
        if isinstance(function, Function):
            source = inputs.paths[name]
            roots = [bundle / root for root in carried.roots.get(name, ())] or [source.parent, top]
            first = 1 if function.sha256 else 2
            inputs.functions[name] = facts_of(function, follow(source, roots[:first], top, roots[first:]), top)
        else:
            inputs.code_top = top
    return inputs
