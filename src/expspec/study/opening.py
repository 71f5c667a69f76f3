"""Opening what a command is given, a spec, a study, a bundle or a run, with `--target` and `--set` applied."""

import os
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.text import display_path
from expspec.plan.plan import contract_at
from expspec.spec.loader import Contract, load, with_flags
from expspec.spec.overrides import Overrides, as_flags
from expspec.spec.study import Study, is_study, load_study

PathLike = str | os.PathLike[str]


def open_spec(
    spec: PathLike | Contract, target: PathLike | None = None, overrides: Overrides = (), offline: bool = False
) -> Contract:
    """Load a spec, with pins for the sources that the overrides chose. A loaded spec keeps its earlier overrides."""
    if not isinstance(spec, Contract):
        return _with_flag_pins(open_unpinned(spec, target, overrides), offline)
    if target is not None:
        return open_spec(spec.path, target, [*spec.flags, *as_flags(overrides)], offline)
    if not overrides:
        return spec
    changed = _with_flag_pins(with_flags(spec, as_flags(overrides)), offline)
    return changed if spec.tree else replace(changed, tree=None)


def open_any(spec: PathLike | Contract, overrides: Overrides = ()) -> Contract:
    """The contract of a spec, a bundle or a run."""
    if not isinstance(spec, Contract) and Path(spec).is_dir():
        spec = contract_at(Path(spec))
    return open_spec(spec, None, overrides)


def open_unpinned(spec: PathLike, target: PathLike | None, overrides: Overrides) -> Contract:
    """Load a spec with only the pins that its files have."""
    if is_study(Path(spec)):
        fix = "Give one of its specs. A study can be pinned, validated, compiled, run and compared."
        raise ExpspecError(f"{display_path(Path(spec))} is a study, not one spec.", fix=fix)
    return load(Path(spec), target=None if target is None else Path(target), flags=as_flags(overrides))


def open_study(
    spec: PathLike | Contract, target: PathLike | None = None, overrides: Overrides = (), offline: bool = False
) -> Study | None:
    """Load a study, with pins for the sources that the overrides chose. None if this is not a study."""
    if isinstance(spec, Contract) or not is_study(Path(spec)):
        return None
    study = load_study(Path(spec), target=None if target is None else Path(target), flags=as_flags(overrides))
    cells = [replace(cell, contract=_with_flag_pins(cell.contract, offline)) for cell in study.cells]
    return replace(study, cells=cells)


def _with_flag_pins(contract: Contract, offline: bool) -> Contract:
    if not contract.flags:
        return contract
    from expspec.sources.pinning import with_flag_pins

    return with_flag_pins(contract, offline=offline)
