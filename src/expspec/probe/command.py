"""Launching a probe, and reporting on it."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from expspec.bundle.environment import job_caches, require_prefetched
from expspec.bundle.launchers import LAUNCHERS
from expspec.bundle.run import JobCannotStart, started, write_for_later
from expspec.core.errors import CAN_START, ExpspecError, RuleViolation, as_own_error
from expspec.core.extras import require_extra
from expspec.core.findings import Finding, Report
from expspec.plan.allocation import has_own_python
from expspec.plan.methods import method_of
from expspec.plan.validation import validate
from expspec.probe.server import doubts, server_options, without_weights
from expspec.record.reader import read_record
from expspec.spec.loader import Contract
from expspec.verify.health.policy import warnings_sentence
from expspec.verify.run import judge

_KEEP = "keep"
"""A file that stops the temporary folder from being deleted."""


@dataclass(frozen=True)
class Options:
    groups: int
    server: str | None
    server_model: str | None
    server_key_env: str | None
    run_dir: Path | None
    offline: bool


def probe(contract: Contract, options: Options, before_start: Callable[[Report], None]) -> Report:
    """`before_start` gets the validation's report, once it is certain that the job starts."""
    if options.groups < 1:
        raise ExpspecError("A probe needs at least one group.", fix="Raise `groups`.")
    if options.server is None and (options.server_model or options.server_key_env):
        raise ExpspecError("No server is named.", fix="Add `--server URL`, or leave out the other server options.")
    try:
        with job_caches(contract.spec), _scratch() as scratch:
            if not method_of(contract.spec).samples_rollouts:
                return _nothing_to_sample(contract, options.offline)
            if options.server is None:
                return _launch(contract, options, {}, scratch, before_start)
            return _from_server(contract, options, scratch, before_start)
    except (BrokenPipeError, JobCannotStart):
        raise
    except RuleViolation as violation:
        return Report(violation.findings, details={"probe": None})
    except OSError as error:
        raise as_own_error(error) from error


def _nothing_to_sample(contract: Contract, offline: bool) -> Report:
    """SFT's signal is its supervised tokens, which validation checks."""
    checked = validate(contract, offline=offline)[1]
    summary = (
        f"{contract.spec.name} is {contract.spec.method.upper()}, which has no rollouts or rewards to probe, and it "
        "validates. Its signal is the supervised tokens, which `expspec preview` shows."
    )
    return replace(
        checked, summary=summary if checked.verdict == "pass" else checked.summary, tables=(), details={"probe": None}
    )


def _from_server(contract: Contract, options: Options, scratch: Path, before_start: Callable[[Report], None]) -> Report:
    spec = contract.spec
    assert options.server is not None and spec.grpo is not None
    server = server_options(spec, options.server, options.server_model, options.server_key_env)
    local = without_weights(contract, scratch, options.server_key_env, offline=options.offline)
    report = _launch(
        local, options, {"server": server, "has_teachers": bool(spec.grpo.teachers)}, scratch, before_start
    )
    findings = [*report.findings, *contract.located(doubts(spec, server["model"]))]
    summary = report.summary
    if report.verdict == "pass":
        summary = summary.removesuffix(warnings_sentence(report.findings)) + warnings_sentence(findings)
    return replace(report, findings=findings, summary=summary, digest=contract.digest)


def _launch(
    contract: Contract, options: Options, more: dict[str, Any], scratch: Path, before_start: Callable[[Report], None]
) -> Report:
    spec, run_dir = contract.spec, options.run_dir
    context, checked = validate(contract, offline=options.offline)
    if checked.verdict == "fail" or context.batch is None:
        return replace(checked, details={"probe": None})
    context = replace(context, purpose="probe", options={"groups": options.groups, **more})
    if LAUNCHERS[spec.target.launcher].how_to_start(spec):
        before_start(checked)
        written = write_for_later(context)
        return replace(written, details={"probe": None, **written.details})
    require_prefetched(contract)
    is_local = spec.target.launcher == "local"
    if is_local and not has_own_python(spec):
        require_extra("train", "A probe", "torch", "trl")
    is_temporary = is_local and run_dir is None  # a scheduler's job needs a folder that its nodes can reach
    folder = scratch / "probe" if is_temporary else run_dir
    with started(
        context, folder, resume=False, offline=options.offline, before_start=lambda: before_start(checked)
    ) as launch:
        report = launch.wait()
    if report is None:
        record = read_record(launch.run_dir)
        assert record is not None, "the job has started"
        report = judge(record)
    elif launch.job and launch.job.is_detached and launch.was_interrupted:
        report = replace(report, findings=[_left_running(finding, launch.run_dir) for finding in report.findings])
    if unreachable := next((f for f in report.findings if f.rule == CAN_START.id), None):
        raise ExpspecError(unreachable.message, fix=unreachable.fix)
    details = {"probe": None, **report.details, "run_dir": str(launch.run_dir)}
    if is_temporary and not any(scratch.name in (finding.fix or "") for finding in report.findings):
        details["run_dir"] = None
    elif is_temporary:  # a fix points to a traceback in it
        (scratch / _KEEP).touch()
    return replace(report, details=details)


def _left_running(finding: Finding, run_dir: Path) -> Finding:
    return replace(finding, fix=f"Its result will be at the end of its log, in {run_dir}.")


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="expspec-probe-")).resolve()
    try:
        yield folder
    finally:
        if (folder / _KEEP).exists():
            print(f"The probe's files are kept in {folder}.", file=sys.stderr)
        else:
            shutil.rmtree(folder, ignore_errors=True)
