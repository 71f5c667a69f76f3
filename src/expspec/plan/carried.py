"""The prompt and the code that a bundle carries: where each file goes, and finding them again inside the job."""

from dataclasses import dataclass, field
from pathlib import Path

from expspec.core.errors import Refusal
from expspec.core.hashing import sha256_file
from expspec.core.text import shown
from expspec.sources import python
from expspec.sources.code import FunctionFacts
from expspec.sources.fetch import broken_pin
from expspec.sources.inputs import Inputs
from expspec.sources.problems import PIN_HOLDS
from expspec.spec.loader import Contract
from expspec.spec.pins import Function


@dataclass(frozen=True)
class Carried:
    """Names inside the bundle. `paths` gives each field's file, and `tops` the folder that its imports start from."""

    paths: dict[str, str] = field(default_factory=dict)
    tops: dict[str, str] = field(default_factory=dict)
    sha256: dict[str, str] = field(default_factory=dict)


def gather(inputs: Inputs) -> tuple[Carried, dict[str, Path]]:
    """What to carry, and the original of each file."""
    carried = Carried()
    originals: dict[str, Path] = {}
    folders: dict[Path, str] = {}

    def carry(top: Path, files: list[Path]) -> str:
        folder = folders.setdefault(top, f"code-{len(folders) + 1}" if folders else "code")
        originals.update({f"{folder}/{file.relative_to(top).as_posix()}": file for file in files})
        return folder

    for name in inputs.texts:
        carried.paths[name] = f"inputs/{name}{inputs.paths[name].suffix}"
        originals[carried.paths[name]] = inputs.paths[name]
    if inputs.code_top is not None:
        carried.tops["code"] = carry(inputs.code_top, inputs.code_files)
    for name, facts in inputs.functions.items():
        carried.tops[name] = carry(facts.top, list(facts.files))
        carried.paths[name] = f"{carried.tops[name]}/{facts.file.relative_to(facts.top).as_posix()}"
    carried.sha256.update({name: sha256_file(originals[name]) for name in sorted(originals)})
    return carried, originals


def unpack(carried: Carried, bundle: Path, contract: Contract) -> Inputs:
    """The bundle's copies as inputs. Raises Refusal where one is not what the compiler checked."""
    owners = {file: name for name, file in carried.paths.items()}
    for file, expected in carried.sha256.items():
        path, owner = bundle / file, owners.get(file, "code")
        if not path.is_file():
            raise Refusal(PIN_HOLDS.fail(f"The bundle has lost {shown(path)}.", fix="Compile it again.", field=owner))
        if (observed := sha256_file(path)) != expected:
            raise Refusal(broken_pin(owner, path, expected, observed))
    inputs = Inputs(paths={name: bundle / file for name, file in carried.paths.items()})
    for name, folder in carried.tops.items():
        top, function = bundle / folder, contract.pinned[name]
        if isinstance(function, Function):
            source = inputs.paths[name]
            files = tuple(python.closure(source, top))
            inputs.functions[name] = FunctionFacts(top, source, files, python.find(source, function.symbol))
        else:
            inputs.code_top = top
    return inputs
