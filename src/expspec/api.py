"""The Python API. Each function does what the command of the same name does, and returns a typed result.

Where the command would exit with 2, the function raises ExpspecError.
"""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError, RuleViolation, SpecError, as_own_error
from expspec.core.findings import Finding, Report, Updates, WeightTotals
from expspec.core.text import display_path, pluralize
from expspec.diff import changes
from expspec.diff.changes import Change, Diff
from expspec.plan import validation
from expspec.record.versions import run_versions, version_changes
from expspec.spec.loader import Contract
from expspec.spec.overrides import Overrides, as_flags
from expspec.spec.study import is_study
from expspec.study.opening import PathLike, open_any, open_spec, open_study, open_unpinned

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
    "probe",
    "run",
    "smoke",
    "validate",
    "verify",
]


def load(
    spec: PathLike, *, target: PathLike | None = None, overrides: Overrides = (), offline: bool = False
) -> Contract:
    """Read a spec and the specs that it extends. Raises SpecError, listing every error, if it is malformed.

    `overrides` is `--set`: a mapping such as `{"train.steps": 8}`, or texts such as `["train.steps=8"]`. A source that
    it names is pinned in memory; with `offline`, only a local one.
    """
    return open_spec(spec, target, overrides, offline)


def pin(spec: PathLike, *, update: bool = False, only: str | Sequence[str] = (), overrides: Overrides = ()) -> Report:
    """Fill in the spec's missing pins, in place. With `only`, update the pins at and below those fields instead."""
    from expspec.sources import pinning

    fields = [only] if isinstance(only, str) else only
    try:
        if is_study(Path(spec)):
            from expspec.study.compiling import pin_study

            return pin_study(Path(spec), update=update, only=fields, flags=as_flags(overrides))
        return pinning.pin(open_unpinned(spec, None, overrides), update=update, only=fields)
    except SpecError as error:
        return _malformed(spec, error)


def validate(
    spec: PathLike | Contract, *, offline: bool = False, target: PathLike | None = None, overrides: Overrides = ()
) -> Report:
    """Run every check that is possible before launch."""
    try:
        if study := open_study(spec, target, overrides, offline):
            from expspec.study.compiling import validate_study

            return validate_study(study, offline=offline)[1]
        return validation.validate(open_spec(spec, target, overrides, offline), offline=offline)[1]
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
    overrides: Overrides = (),
) -> Report:
    """Validate, then write a bundle to `out` (default `generated/NAME`); with `check`, only compare with it."""
    from expspec.bundle.compiler import compile_bundle

    try:
        if study := open_study(spec, target, overrides, offline):
            from expspec.study.compiling import compile_study

            return compile_study(study, _path(out), offline=offline, check=check, wheel=wheel)
        contract = open_spec(spec, target, overrides, offline)
        return compile_bundle(contract, _path(out), offline=offline, check=check, wheel=wheel)
    except SpecError as error:
        return _malformed(spec, error)


def run(
    spec: PathLike | Contract,
    *,
    run_dir: PathLike | None = None,
    resume: bool = False,
    offline: bool = False,
    target: PathLike | None = None,
    progress: bool = False,
    overrides: Overrides = (),
    repin: bool = False,
    detach: bool = False,
    code_check: bool = True,
) -> Report:
    """Compile a spec or a study, train in child processes or Slurm jobs, and verify. Blocks until the jobs end.

    `details["run_dir"]` of the report names the run folder, unless the launch was refused. The job's output goes to
    standard error. While the main thread waits here, Ctrl-C and SIGTERM act as they do on `expspec run`. With `repin`,
    the pins of local code are first updated in the spec's files. With `detach` it returns once Slurm has the jobs.
    With `code_check`, the spec's code is tried here before a new run is queued.
    """
    from expspec.bundle.code_check import check_before_queue
    from expspec.bundle.run import JobCannotStart

    def before_launch(contracts: Sequence[Contract]) -> None:
        if code_check and not resume:
            check_before_queue(contracts, detach=detach)

    if repin and (resume or isinstance(spec, Contract)):
        cause = "A resumed run must keep its code" if resume else "`repin` edits a spec's file, and needs its path"
        raise ExpspecError(f"{cause}.", fix="Leave out `--repin`, or start a new run from the spec's file.")
    try:
        if repin and not isinstance(spec, Contract) and (pinned := _repin(spec, overrides)).verdict == "fail":
            return pinned
        if study := open_study(spec, target, overrides, offline):
            from expspec.study.running import run_study

            def prepare(checked: Report) -> None:
                _warn(checked)
                before_launch([cell.contract for cell in study.cells])

            folder = _path(run_dir)
            return run_study(
                study, folder, resume=resume, offline=offline, progress=progress, before_start=prepare, detach=detach
            )
        contract = open_spec(spec, target, overrides, offline)
        return _run(contract, _path(run_dir), resume, offline, progress, detach, before_launch)
    except (BrokenPipeError, JobCannotStart):
        raise
    except RuleViolation as violation:
        return Report(violation.findings)
    except OSError as error:
        raise as_own_error(error) from error


def smoke(
    spec: PathLike | Contract,
    *,
    on_target: bool = False,
    run_dir: PathLike | None = None,
    offline: bool = False,
    target: PathLike | None = None,
    overrides: Overrides = (),
) -> Report:
    """Run the whole job for two steps on a shrunken random copy of the model: on this CPU, or `on_target`."""
    from expspec.bundle.run import JobCannotStart
    from expspec.smoke.command import smoke

    try:
        return smoke(open_spec(spec, target, overrides, offline), _path(run_dir), on_target=on_target, offline=offline)
    except (BrokenPipeError, JobCannotStart):
        raise
    except RuleViolation as violation:
        return Report(violation.findings)
    except OSError as error:
        raise as_own_error(error) from error


def probe(
    spec: PathLike | Contract,
    *,
    groups: int = 64,
    server: str | None = None,
    server_model: str | None = None,
    server_key_env: str | None = None,
    run_dir: PathLike | None = None,
    offline: bool = False,
    target: PathLike | None = None,
    overrides: Overrides = (),
) -> Report:
    """Sample groups from the starting model and score them, without training. `details["probe"]` has the figures."""
    from expspec.probe.command import Options, probe

    options = Options(groups, server, server_model, server_key_env, _path(run_dir), offline)
    try:
        return probe(open_spec(spec, target, overrides, offline), options, before_start=_warn)
    except SpecError as error:
        return _malformed(spec, error)


def diff(a: PathLike | Contract, b: PathLike | Contract, *, overrides: Overrides = ()) -> Diff:
    """Compare the settings of two specs, bundles or runs, and two runs' package versions. `overrides` changes `b`."""
    result = changes.diff(open_any(a), open_any(b, overrides))
    return replace(result, packages=version_changes(_versions(a), _versions(b)))


def verify(
    spec: PathLike | Contract,
    run_dir: PathLike,
    *,
    base: PathLike | None = None,
    progress: bool = False,
    overrides: Overrides = (),
) -> Report:
    """Check a run against a spec or bundle. `base` is a copy of the starting model, if the original has moved."""
    from expspec.verify.run import verify

    return verify(open_any(spec, overrides), Path(run_dir), base=_path(base), progress=progress)


def audit(
    path: PathLike,
    base: PathLike | None = None,
    *,
    adapter: PathLike | None = None,
    log_only: bool = False,
    progress: bool = False,
) -> Report:
    """Check whether any run really trained, without a spec. `base` is a folder, or `REPO@REVISION` on the Hub."""
    from expspec.verify.audit import audit

    base_name = None if base is None else os.fspath(base)
    return audit(Path(path), base_name, adapter=_path(adapter), log_only=log_only, progress=progress)


def _run(
    contract: Contract,
    run_dir: Path | None,
    resume: bool,
    offline: bool,
    progress: bool,
    detach: bool,
    before_launch: Callable[[Sequence[Contract]], None],
) -> Report:
    from expspec.bundle.detached import require_detachable, submitted
    from expspec.bundle.environment import job_caches, require_prefetched
    from expspec.bundle.run import require_launchable, started

    require_launchable(contract.spec)
    if detach:
        require_detachable(contract.spec)
    with job_caches(contract.spec):
        context, checked = validation.validate(contract, offline=offline, resume=resume)
        if checked.verdict == "fail" or context.batch is None:
            return checked
        require_prefetched(contract)
        before_launch([contract])
        with started(
            context, run_dir, resume=resume, offline=offline, before_start=lambda: _warn(checked), detach=detach
        ) as launch:
            report = submitted(launch) if detach else launch.wait()
        report = report or verify(contract, launch.run_dir, progress=progress)
    return replace(report, details={"run_dir": str(launch.run_dir), **report.details})


def _warn(report: Report) -> None:
    from expspec.report.text import print_warnings

    print_warnings(report, sys.stderr)


def _repin(spec: PathLike, overrides: Overrides) -> Report:
    """Update the pins of local code, and show the values that moved."""
    from expspec.report.text import print_report
    from expspec.sources.pinning import changed_local_code, pin_fields

    if is_study(Path(spec)):
        from expspec.study.compiling import pin_arms

        report = pin_arms(Path(spec), changed_local_code, True, as_flags(overrides))
    else:
        contract = open_unpinned(spec, None, overrides)
        report = pin_fields(contract, changed_local_code(contract), update=True)
    if report.tables and report.verdict == "pass":
        print_report(report, sys.stderr)
        print(file=sys.stderr)
    return report


def _versions(side: PathLike | Contract) -> dict[str, str]:
    """The package versions of a run folder. A spec or a bundle has none."""
    from expspec.record.reader import read_record

    record = None if isinstance(side, Contract) else read_record(Path(side))
    return run_versions(record) if record else {}


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _malformed(spec: PathLike | Contract, error: SpecError) -> Report:
    path = spec.path if isinstance(spec, Contract) else Path(spec)
    return Report(error.findings, f"{display_path(path)} has {pluralize(len(error.findings), 'error')}.")
