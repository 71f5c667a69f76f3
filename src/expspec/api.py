"""The Python API. Each does what the command of its name does, and returns a typed result.

Where the command would exit with 2, the function raises ExpspecError.
"""

import os
from pathlib import Path

from expspec.core.errors import ExpspecError, SpecError
from expspec.core.findings import Finding, Report, Updates, WeightTotals
from expspec.core.text import display_path, pluralize
from expspec.diff import changes
from expspec.diff.changes import Change, Diff
from expspec.plan import validation
from expspec.plan.plan import contract_at
from expspec.spec import loader
from expspec.spec.loader import Contract
from expspec.spec.study import is_study, load_study

__all__ = [
    "Change",
    "Contract",
    "Diff",
    "ExpspecError",
    "Finding",
    "Report",
    "SpecError",
    "Updates",
    "WeightTotals",
    "audit",
    "compile",
    "diff",
    "load",
    "pin",
    "validate",
    "verify",
]

PathLike = str | os.PathLike[str]


def load(spec: PathLike, *, target: PathLike | None = None) -> Contract:
    """Read a spec and its parents. Raises SpecError, with every fault, where it is malformed."""
    if is_study(Path(spec)):
        fix = "Run `expspec compile` on it, and then the launch.sh or array.sbatch that it writes."
        raise ExpspecError(f"{display_path(Path(spec))} is a study, not one spec.", fix=fix)
    return loader.load(Path(spec), target=_path(target))


def pin(spec: PathLike, *, update: bool = False) -> Report:
    """Fill in the spec's missing pins, in place."""
    from expspec.sources import pinning

    try:
        if is_study(Path(spec)):
            from expspec.study.compiling import pin_study

            return pin_study(Path(spec), update=update)
        return pinning.pin(load(spec), update=update)
    except SpecError as error:
        return _malformed(spec, error)


def validate(spec: PathLike | Contract, *, offline: bool = False, target: PathLike | None = None) -> Report:
    """Apply every rule that can be decided before launch."""
    try:
        if not isinstance(spec, Contract) and is_study(Path(spec)):
            from expspec.study.compiling import validate_study

            return validate_study(load_study(Path(spec), target=_path(target)), offline=offline)[1]
        return validation.validate(_contract(spec, target), offline=offline)[1]
    except SpecError as error:
        return _malformed(spec, error)


def compile(
    spec: PathLike | Contract,
    out: PathLike | None = None,
    *,
    offline: bool = False,
    check: bool = False,
    wheel: bool = False,
    target: PathLike | None = None,
) -> Report:
    """Validate, then write a bundle to `out` (default `generated/NAME`); with `check`, only compare with it."""
    from expspec.bundle.compiler import compile_bundle

    try:
        if not isinstance(spec, Contract) and is_study(Path(spec)):
            from expspec.study.compiling import compile_study

            study = load_study(Path(spec), target=_path(target))
            return compile_study(study, _path(out), offline=offline, check=check, wheel=wheel)
        return compile_bundle(_contract(spec, target), _path(out), offline=offline, check=check, wheel=wheel)
    except SpecError as error:
        return _malformed(spec, error)


def diff(a: PathLike | Contract, b: PathLike | Contract) -> Diff:
    """Compare two specs, bundles or runs by meaning."""
    return changes.diff(_stored_or_written(a), _stored_or_written(b))


def verify(
    spec: PathLike | Contract, run_dir: PathLike, *, base: PathLike | None = None, progress: bool = False
) -> Report:
    """Hold a run to a spec or bundle. `base` is a copy of the starting model, where the original is not at hand."""
    from expspec.verify import run

    return run.verify(_stored_or_written(spec), Path(run_dir), base=_path(base), progress=progress)


def audit(
    path: PathLike,
    base: PathLike | None = None,
    *,
    adapter: PathLike | None = None,
    log_only: bool = False,
    progress: bool = False,
) -> Report:
    """Tell whether any run trained, without a spec. `base` is a folder, or `REPO@REVISION` on the Hub."""
    from expspec.verify import audit as auditing

    where = None if base is None else os.fspath(base)
    return auditing.audit(Path(path), where, adapter=_path(adapter), log_only=log_only, progress=progress)


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _stored_or_written(spec: PathLike | Contract) -> Contract:
    return spec if isinstance(spec, Contract) else contract_at(Path(spec))


def _contract(spec: PathLike | Contract, target: PathLike | None = None) -> Contract:
    if isinstance(spec, Contract):
        return spec if target is None else load(spec.path, target=target)
    return load(spec, target=target)


def _malformed(spec: PathLike | Contract, error: SpecError) -> Report:
    path = spec.path if isinstance(spec, Contract) else Path(spec)
    return Report(error.findings, f"{display_path(path)} has {pluralize(len(error.findings), 'error')}.")
