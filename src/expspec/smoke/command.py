"""`expspec smoke`: validating a spec without weights, launching its smoke test, and reporting on the user's files."""

import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from expspec.bundle.environment import job_caches
from expspec.bundle.launchers import LAUNCHERS
from expspec.bundle.run import JobCannotStart, started, write_for_later
from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Report, first_problem
from expspec.core.text import display_path
from expspec.plan.allocation import has_own_python
from expspec.plan.bundled_files import gather
from expspec.plan.context import ValidationContext
from expspec.plan.requirements import missing_modules
from expspec.plan.rules.requirements import IMPORTS_AVAILABLE
from expspec.plan.smoke import COPIES, options_for
from expspec.plan.validation import validate
from expspec.record.names import BUNDLE, MODEL, RECORD
from expspec.record.reader import read_record
from expspec.smoke.spec import on_cpu, smoke_spec
from expspec.sources.imports import Need
from expspec.sources.inputs import Inputs
from expspec.spec.loader import Contract
from expspec.verify.run import judge


def smoke(contract: Contract, run_dir: Path | None = None, *, on_target: bool = False, offline: bool = False) -> Report:
    """Without `run_dir`, the random weights are deleted after a pass."""
    if run_dir and (run_dir / RECORD).exists():
        raise ExpspecError(f"{display_path(run_dir)} is in use already.", fix="Choose a new folder.")
    with job_caches(contract.spec if on_target else on_cpu(contract.spec)):
        real, checked = validate(contract, offline=offline, configs_only=True)
        if checked.verdict == "fail" or real.batch is None:
            return checked
        spec, batch = smoke_spec(contract.spec, real.batch, on_target=on_target)
        options = options_for(contract, real.batch, on_target=on_target)
        context = ValidationContext(replace(contract, spec=spec), real.inputs, batch, purpose="smoke", options=options)
        warnings = [finding for finding in checked.findings if finding.status == "warn"]
        uses_this_python = not (on_target or has_own_python(spec) or "PYTHONPATH" in spec.target.env)
        if LAUNCHERS[spec.target.launcher].how_to_start(spec):
            report = write_for_later(context, run_dir)
        elif uses_this_python and (missing := list(_missing_imports(real.inputs))):
            report, warnings = Report(missing), [each for each in warnings if each.rule != IMPORTS_AVAILABLE.id]
        else:
            report = _launched(context, run_dir, on_target, offline)
    unique = {(f.rule, f.status, f.message): f for f in (*contract.located(report.findings), *warnings)}
    problem = first_problem(report.findings)
    summary = report.summary or (problem.message.splitlines()[0] if problem else "")
    return replace(
        report, findings=list(unique.values()), summary=summary, details={"purpose": "smoke", **report.details}
    )


def _missing_imports(inputs: Inputs) -> Iterator[Finding]:
    for module, (field, need) in missing_modules(inputs).items():
        if need == Need.ALWAYS:
            message = f"The code imports `{module}`, which {sys.executable} cannot find."
            yield IMPORTS_AVAILABLE.fail(message, fix="Install it here, or pass `--on-target`.", field=field)


def _launched(context: ValidationContext, run_dir: Path | None, on_target: bool, offline: bool) -> Report:
    try:
        with started(context, run_dir, resume=False, offline=offline) as launch:
            report = launch.wait()
    except JobCannotStart as refusal:
        if not on_target:  # this machine lacks a package, which says nothing about the job
            raise
        return Report(refusal.findings)
    if report is None:
        record = read_record(launch.run_dir)
        assert record is not None, "the job has started"
        report = judge(record)
    elif report.verdict == "unverified":  # the user stopped following it
        fix = f"If it was queued, its verdict will be at the end of its log, in {display_path(launch.run_dir)}."
        report = replace(report, findings=[replace(finding, fix=fix) for finding in report.findings])
    if run_dir is None and report.verdict == "pass":
        for folder in (launch.run_dir / COPIES, launch.run_dir / MODEL, *launch.run_dir.glob("checkpoint-*")):
            shutil.rmtree(folder, ignore_errors=True)
    findings = list(_in_own_files(report.findings, context.inputs, launch.run_dir / BUNDLE))
    return replace(report, findings=findings, details={**report.details, "run_dir": str(launch.run_dir)})


def _in_own_files(findings: Iterable[Finding], inputs: Inputs, bundle: Path) -> Iterator[Finding]:
    """Point each finding in the bundle's copy of the code at the file that the user edits."""
    originals = {(bundle / name).resolve(): original for name, original in gather(inputs)[1].items()}
    for finding in findings:
        original = originals.get(Path(finding.file).resolve()) if finding.file else None
        yield replace(finding, file=display_path(original)) if original else finding
