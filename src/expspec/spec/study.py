"""A study file: a base spec, arms or a grid over it, seeds, and the fields that may vary."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from expspec.core.errors import ExpspecError, SpecError
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import closest
from expspec.spec import errors
from expspec.spec.base import LocalPath, Many, Natural, Section, marker, setting
from expspec.spec.credentials import secret_findings
from expspec.spec.fields import declared
from expspec.spec.loader import Contract, load, parse_section
from expspec.spec.merging import merge
from expspec.spec.overrides import apply_flags
from expspec.spec.pins import locate
from expspec.spec.tree import Budget, Node, Scalar, read_tree

MAX_RUNS = 1000
_NAMES_CONTENT = ("repo", "git", "path", "function", "revision", "file", "split", "subset")
_SET_ON_THE_STUDY = ("study", "seeds", "vary", "known_confounds")

STUDY_VALID = Rule(
    "study-well-formed",
    reason=f"A study has from 2 to {MAX_RUNS:,} uniquely named runs, which are arms or seeds. An arm is a spec file, "
    "or changes to `base`.",
    fix="Correct the study at the marked place.",
)


class StudyFile(Section):
    """Several runs that are meant to be compared."""

    expspec: Literal[1] = setting(doc="The format's version.")
    study: Annotated[str, Field(min_length=1, max_length=80)] = setting(doc="The study's name.")
    description: str = setting("", doc="Free text.")
    base: LocalPath | None = setting(None, doc="The spec that the arms and the grid change.")
    vary: Many[str] = setting((), doc="The fields or sections in which arms may differ. Seeds alone need none.")
    known_confounds: Many[str] = setting((), doc="Other fields that may differ. `compare` still reports them.")
    seeds: Many[Annotated[Natural, Field(lt=2**32 - 4096)]] = setting((), doc="Each arm runs once with each of these.")
    arms: dict[str, Any] = setting({}, doc="The variants to compare, by name: overrides of `base`, or a spec's path.")
    grid: dict[str, Any] = setting({}, doc="A list of values for each field. Each arm is run with every combination.")


@dataclass(frozen=True)
class Cell:
    """One run of a study. `name` names its bundle and run folder, and `entry` is its arm's YAML node."""

    arm: str
    name: str
    contract: Contract
    entry: Node


@dataclass(frozen=True)
class Study:
    path: Path
    file: StudyFile
    tree: Node
    cells: Sequence[Cell]
    flags: Sequence[str] = ()

    @property
    def arms(self) -> dict[str, Cell]:
        """The first cell of each arm."""
        names = dict.fromkeys(cell.arm for cell in self.cells)
        return {name: next(cell for cell in self.cells if cell.arm == name) for name in names}


def is_study(path: Path) -> bool:
    """Whether a file is a study. False if it cannot be parsed, so that the spec loader reports the error."""
    try:
        tree = read_tree(path) if path.is_file() else None
    except ExpspecError:
        return False
    return tree is not None and tree.child("study") is not None and tree.child("method") is None


def load_study(path: Path, *, target: Path | None = None, flags: Sequence[str] = ()) -> Study:
    """Load a study and its specs. The values of `--set` in `flags` apply to every run, or to a key such as `seeds`.

    Raises ExpspecError where the file cannot be read, and SpecError where it or one of its arms is malformed.
    """
    own = [flag for flag in flags if re.split("[.=]", flag)[0] in _SET_ON_THE_STUDY]
    of_runs = [flag for flag in flags if flag not in own]
    tree = apply_flags(read_tree(path), own, path.parent)
    if isinstance(tree.value, dict):
        tree = replace(tree, value={key: node for key, node in tree.value.items() if not key.startswith("x-")})
    if secrets := secret_findings(tree):
        raise SpecError(*secrets)
    file = parse_section(StudyFile, tree)
    if found := list(_study_errors(file, tree)):
        raise SpecError(*found)
    cells = [cell for arm in file.arms or [None] for cell in _cells(path, file, arm, target, of_runs)]
    names = [cell.name.lower() for cell in cells]
    if twice := next((cell for cell in cells if names.count(cell.name.lower()) > 1), None):
        message = f"Two runs would be named {twice.name}."
        raise SpecError(STUDY_VALID.fail(message, fix="Rename an arm, or remove a value.", **place(twice.entry)))
    if len({cell.arm for cell in cells}) == 1:
        file = file.model_copy(update={"vary": ()})  # its runs are replicates of one arm
    return Study(path, file, tree, cells, flags)


def place(node: Node) -> dict[str, Any]:
    return (node.key or node.place).details()


def unknown_field(name: str) -> tuple[str, str] | None:
    """The error and its fix if `name` is not a field or section of a spec."""
    fields, general = declared(), re.sub(r"\.\d+(?=\.|$)", "", name)
    if general in fields and marker(fields[general][1], "pin"):
        return f"`{name}` only locates content.", f"Name the whole source, `{name.rpartition('.')[0] or 'model'}`."
    mappings = [path for path, (_, info) in fields.items() if isinstance(info.default, dict) and "args" not in path]
    if general in fields or general.startswith(tuple(f"{path}." for path in mappings)):
        return None
    match = closest(general, fields) or next((path for path in fields if path.endswith(f".{general}")), None)
    return f"A spec has no field `{name}`.", f"Did you mean `{match}`?" if match else "`expspec schema` lists them."


def _study_errors(file: StudyFile, tree: Node) -> Iterator[Finding]:
    for key in ("vary", "known_confounds"):
        for index, name in enumerate(getattr(file, key)):
            if problem := unknown_field(name):
                yield STUDY_VALID.fail(problem[0], fix=problem[1], **errors.at(tree, [key, index]))
    if len(set(file.seeds)) < len(file.seeds):
        yield STUDY_VALID.fail("A seed is listed twice.", fix="Remove one.", **errors.at(tree, ["seeds"]))
    arms = max(1, len(file.arms))
    for name, values in file.grid.items():
        arms *= len(values) if isinstance(values, list) and values else 2
        if not isinstance(values, list) or not values or name in ("seed", "name"):
            message = (
                f"`{name}` needs a list of values." if name not in ("seed", "name") else f"The study sets `{name}`."
            )
            yield STUDY_VALID.fail(message, **errors.at(tree, ["grid", name], key=True))
    for name, arm in file.arms.items():
        if isinstance(arm, list):
            yield STUDY_VALID.fail("An arm is a mapping of changes, or a path.", **errors.at(tree, ["arms", name]))
    if file.base is None and not (file.arms and all(isinstance(arm, str) for arm in file.arms.values())):
        yield STUDY_VALID.fail(
            "The study has no spec to change.", fix="Add `base: FILE`.", **errors.at(tree, ["study"])
        )
    if arms > 1 and not file.vary:
        fix = f"Add `vary: [{', '.join(file.grid) or 'FIELD'}]`, with the fields in which the arms may differ."
        yield errors.FIELD_PRESENT.fail("`vary` is required.", fix=fix, **errors.at(tree, ["vary"]))
    if arms < 2 and len(file.seeds) < 2:
        message, fix = "The study has fewer than two arms or seeds.", "Add `arms`, a `grid`, or several `seeds`."
        yield STUDY_VALID.fail(message, fix=fix, **errors.at(tree, ["study"]))
    elif (runs := arms * max(1, len(file.seeds))) > MAX_RUNS:
        message = f"The study has {runs:,} runs, and the limit is {MAX_RUNS:,}."
        yield STUDY_VALID.fail(message, fix="Split it.", **errors.at(tree, ["study"]))


def _cells(path: Path, file: StudyFile, arm: str | None, target: Path | None, flags: Sequence[str]) -> Iterator[Cell]:
    own = file.arms[arm] if arm is not None else None
    spec = locate(path.parent, own.replace("\\", "/") if isinstance(own, str) else file.base or "")
    # Parse the study again, so that its paths are relative to this spec's folder and it takes precedence over the spec.
    folder = os.path.relpath(os.path.realpath(path.parent), os.path.realpath(spec.parent))
    tree = read_tree(path, folder, Budget(files=-1))
    entry = _children(tree.child("arms"))[arm] if arm is not None else tree.child("grid") or tree
    if not spec.is_file():
        where = entry if isinstance(own, str) else tree.child("base") or tree
        raise SpecError(STUDY_VALID.fail(f"There is no spec at {spec}.", fix="Correct the path.", **place(where)))
    axes = [
        [(name, node, index) for index, node in enumerate(values.value if isinstance(values.value, list) else [], 1)]
        for name, values in _children(tree.child("grid")).items()
    ]
    for point in itertools.product(*axes):
        changes = [*_children(entry if arm is not None else None).items(), *((name, node) for name, node, _ in point)]
        overlay = Node({}, entry.place)
        for name, node in changes:
            overlay = merge(overlay, _nested(name, node, spec, overlay))
        label = "_".join([*([arm] if arm is not None else []), *(_label(*axis) for axis in point)])
        label = re.sub(r"[^A-Za-z0-9._-]+", "-", label).strip("-.")[:100] or (
            "arm" if file.arms or file.grid else "base"
        )
        for seed in (None,) if overlay.child("seed") or not file.seeds else file.seeds:
            name = label if seed is None else f"{label}-s{seed}" if file.arms or file.grid else f"s{seed}"
            fixed = {"name": f"{file.study}-{name}"} | ({} if seed is None else {"seed": str(seed)})
            nodes = {key: Node(Scalar(value), entry.key or entry.place) for key, value in fixed.items()}
            contract = load(spec, target=target, overlay=merge(overlay, Node(nodes, entry.place)), flags=flags)
            yield Cell(label, name, contract, entry)


def _children(node: Node | None) -> dict[str, Node]:
    return node.value if node is not None and isinstance(node.value, dict) else {}


def _label(name: str, node: Node, index: int) -> str:
    """A grid value's label, such as `rank-8`. A source uses its file name, and other mappings their list index."""
    where = next((child for key in ("file", "path", "repo") if (child := node.child(key))), None)
    value = node.value if isinstance(node.value, str) else Path(str(where.value)).stem if where else f"{index}"
    return f"{name.rpartition('.')[2]}-{'none' if node.value is None else value}"


def _nested(name: str, node: Node, spec: Path, overlay: Node) -> Node:
    """Expand `train.steps: 4` to `train: {steps: 4}`. An index changes one item of the base's list."""
    parts = name.split(".")
    if name == "extends" or (len(parts) > 1 and parts[-1] in _NAMES_CONTENT):
        fix = f"Write it as `{'.'.join(parts[:-1])}: {{{parts[-1]}: …}}`, so that it can be pinned."
        fix = "Make the arm the path of a spec." if name == "extends" else fix
        raise SpecError(STUDY_VALID.fail(f"`{name}` cannot be set alone.", fix=fix, **place(node)))
    below = load(spec, overlay=overlay).tree if any(part.isdecimal() for part in parts) else None

    def wrapped(rest: list[str], existing: Node | None) -> Node:
        if not rest:
            return node
        old = existing.child(rest[0]) if existing else None
        if not rest[0].isdecimal():
            return Node({rest[0]: wrapped(rest[1:], old)}, node.place, node.key)
        if existing is None or old is None:
            raise SpecError(STUDY_VALID.fail(f"`{name}` names an item that the base lacks.", **place(node)))
        items = existing.value if isinstance(existing.value, list) else [existing]
        new = merge(old, wrapped(rest[1:], old))
        return Node([new if index == int(rest[0]) else item for index, item in enumerate(items)], node.place, node.key)

    return wrapped(parts, below)
