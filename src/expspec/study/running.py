"""`expspec run` on a study: training and verifying each of its runs."""

import contextlib
import shlex
import sys
from collections.abc import Callable, Generator, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from expspec.bundle.compiler import bundle_files
from expspec.bundle.detached import require_detachable
from expspec.bundle.environment import job_caches, require_prefetched
from expspec.bundle.launchers.slurm_queue import one_listing
from expspec.bundle.resume import check_resume
from expspec.bundle.run import RUNS, Launch, active_job, require_launchable, started
from expspec.bundle.templating import slug
from expspec.core.findings import Finding, Report, Table, first_problem
from expspec.core.rules import Rule
from expspec.core.text import display_path, pluralize
from expspec.plan.context import ValidationContext
from expspec.record.names import BUNDLE
from expspec.spec.study import Study
from expspec.study.compiling import validate_study
from expspec.verify.run import verify

RUNS_PASS = Rule(
    "study-runs-pass",
    reason="A study is complete once each of its runs has trained to its end and passed `verify`.",
    fix="Run the study again with `--resume`, which continues the runs that have not finished.",
)


def run_study(
    study: Study,
    folder: Path | None,
    *,
    resume: bool,
    offline: bool,
    progress: bool,
    before_start: Callable[[Report], None],
    detach: bool = False,
) -> Report:
    """Run each spec in `folder`/NAME. A run that fails does not stop the others, and one that is interrupted does."""
    folder = folder or RUNS / slug(study.file.study)
    for cell in study.cells:
        require_launchable(cell.contract.spec)
        if detach:
            require_detachable(cell.contract.spec)
    with job_caches(study.cells[0].contract.spec), one_listing():
        contexts, checked = validate_study(study, offline=offline, resume=resume)
        if checked.verdict == "fail":
            return checked
        runs = {folder / cell.name: context for cell, context in zip(study.cells, contexts, strict=True)}
        for run_dir, context in runs.items():
            _require_startable(run_dir, context, resume)
        before_start(checked)
        launches = _launches(runs, resume, offline, detach)
        if detach:
            return _submitted(
                study, folder, {launch.run_dir: launch.job.id if launch.job else None for launch in launches}
            )
        reports = _wait_for_each(launches, progress)
    return _report(study, folder, reports)


def _wait_for_each(launches: Generator[Launch, None, None], progress: bool) -> dict[Path, Report]:
    reports = {}
    with contextlib.closing(launches):
        for launch in launches:
            report = launch.wait() or verify(launch.contract, launch.run_dir, progress=progress)
            reports[launch.run_dir] = report
            print(f"{launch.run_dir.name}: {report.verdict.upper()}  {_headline(report)}\n", file=sys.stderr)
            if launch.was_interrupted:
                break
    return reports


def _require_startable(run_dir: Path, context: ValidationContext, resume: bool) -> None:
    """Make the checks of a launch, so that a study is refused before its first run and not hours later."""
    assert context.batch is not None, "a batch that does not split fails a rule"
    require_prefetched(context.contract)
    if active_job(run_dir, resume, context.spec) is None:
        check_resume(run_dir, resume, context.contract, context.batch)


def _launches(
    runs: Mapping[Path, ValidationContext], resume: bool, offline: bool, detach: bool
) -> Generator[Launch, None, None]:
    """Start each run, and yield it to be waited for. A scheduler's jobs are all queued before any is yielded."""
    # Every bundle is built first, so that code that is edited while the study runs does not reach its later runs.
    bundles = {run_dir: bundle_files(context, run_dir / BUNDLE) for run_dir, context in runs.items()}
    queued = []
    for number, (run_dir, context) in enumerate(runs.items(), 1):
        print(f"Run {number} of {len(runs)}: {run_dir.name}", file=sys.stderr)
        with started(context, run_dir, resume=resume, offline=offline, files=bundles[run_dir], detach=detach) as launch:
            if launch.job and launch.job.is_detached:
                queued.append(launch)
            else:
                yield launch
    yield from queued


def _submitted(study: Study, folder: Path, jobs: Mapping[Path, str | None]) -> Report:
    """The report of a study whose jobs are left to the scheduler. A run that had finished has no job."""
    runs = [
        {"name": cell.name, "path": str(folder / cell.name), "job": jobs[folder / cell.name]} for cell in study.cells
    ]
    count = pluralize(sum(map(bool, jobs.values())), "job")
    summary = (
        f"Submitted, and not yet verified: {study.file.study} has {count} for "
        f"{display_path(folder)}. `expspec ls` shows their progress, and `expspec run` with `--resume` follows them."
    )
    table = Table("Runs", ("name", "job"), [(run["name"], run["job"] or "finished") for run in runs])
    return Report([], summary, tables=[table], details={"run_dir": str(folder), "runs": runs})


def _report(study: Study, folder: Path, reports: Mapping[Path, Report]) -> Report:
    findings: list[Finding] = []
    runs, rows = [], []
    for cell in study.cells:
        run_dir = folder / cell.name
        report = reports.get(run_dir) or Report([RUNS_PASS.unverified("The study was stopped before this run ended.")])
        if problem := first_problem(report.findings):
            fix = problem.fix if problem.status == "fail" else RUNS_PASS.fix
            findings.append(replace(problem, message=f"{cell.name}: {problem.message}", fix=fix))
        else:
            findings.append(RUNS_PASS.ok(f"{cell.name} passed."))
        warnings = [finding for finding in report.findings if finding.status == "warn"]
        findings += [replace(warning, message=f"{cell.name}: {warning.message}") for warning in warnings]
        updates, seed = report.updates, cell.contract.spec.seed
        identity = {"name": cell.name, "arm": cell.arm, "seed": seed, "digest": cell.contract.digest}
        runs.append(
            {**identity, "path": str(run_dir), "verdict": report.verdict, "updates": updates and asdict(updates)}
        )
        rows.append((cell.name, report.verdict, updates and updates.steps, updates and updates.effective))
    passed = sum(run["verdict"] == "pass" for run in runs)
    summary = f"{study.file.study}: {passed} of {pluralize(len(runs), 'run')} passed, in {display_path(folder)}."
    if passed > 1:
        words = ["expspec", "compare", display_path(study.path), display_path(folder)]
        words += [word for flag in study.flags for word in ("--set", flag)]
        summary += f" Compare them with `{shlex.join(words)}`."
    table = Table("Runs", ("name", "verdict", "steps", "effective"), rows)
    return Report(findings, summary, tables=[table], details={"run_dir": str(folder), "runs": runs})


def _headline(report: Report) -> str:
    problem = first_problem(report.findings)
    return (problem.message if problem else report.summary).partition("\n")[0]
