"""The prompt and the code that a bundle carries: where each file goes, and finding them again inside the job."""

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
    """Names inside the bundle. `paths` gives each field's file, and `tops` the folder that holds all that it needs.

    `roots` gives the folders that a function's absolute imports start from; by default its own folder and its top.
    """

    paths: dict[str, str] = field(default_factory=dict)
    tops: dict[str, str] = field(default_factory=dict)
    sha256: dict[str, str] = field(default_factory=dict)
    roots: dict[str, list[str]] = field(default_factory=dict)


def gather(inputs: Inputs) -> tuple[Carried, dict[str, Path]]:
    """What to carry, and the original of each file."""
    carried = Carried()
    originals: dict[str, Path] = {}
    folders: dict[Path, str] = {}

    tops = [facts.top for facts in inputs.functions.values()] + ([inputs.code_top] if inputs.code_top else [])

    def name_of(path: Path, top: Path) -> str:
        """Code inside another's folder keeps its place there, so that a module which both import is one module."""
        outermost = min((other for other in tops if top.is_relative_to(other)), key=lambda other: len(other.parts))
        folder = folders.setdefault(outermost, f"code-{len(folders) + 1}" if folders else "code")
        return (folder / path.relative_to(outermost)).as_posix()

    def carry(top: Path, files: list[Path]) -> str:
        originals.update({name_of(file, top): file for file in files})
        return name_of(top, top)

    for name in inputs.texts:
        carried.paths[name] = f"inputs/{name}{inputs.paths[name].suffix}"
        originals[carried.paths[name]] = inputs.paths[name]
    if inputs.code_top is not None:
        carried.tops["code"] = carry(inputs.code_top, inputs.code_files)
    for name, facts in inputs.functions.items():
        carried.tops[name] = carry(facts.top, [*facts.files, *facts.data])
        carried.paths[name] = name_of(facts.file, facts.top)
        carried.roots[name] = [name_of(root, facts.top) for root in facts.found.roots]
    carried.sha256.update({name: sha256_file(originals[name]) for name in sorted(originals)})
    return carried, originals


def unpack(carried: Carried, bundle: Path, contract: Contract) -> Inputs:
    """The bundle's copies as inputs. Raises Refusal where one is not what the compiler checked."""
    owners = {file: name for name, file in carried.paths.items()}
    for file, expected in carried.sha256.items():
        path, owner = bundle / file, owners.get(file, "code")
        if not path.is_file():
            raise RuleViolation(
                PIN_HOLDS.fail(f"The bundle has lost {display_path(path)}.", fix="Compile it again.", field=owner)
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
