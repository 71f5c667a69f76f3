import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Offline, TargetFile, Verbose, finish
from expspec.core.errors import Refusal
from expspec.core.findings import Report
from expspec.core.record import BUNDLE, RECORD
from expspec.core.text import shown

RUNS = Path("runs")


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file.")],
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the run goes. Default: runs/NAME, then runs/NAME-2, ...")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last whole checkpoint.")] = False,
    offline: Offline = False,
    target: TargetFile = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compile a spec, train, and verify. The final model or adapter is in RUN_DIR/model.

    With `launcher: slurm` this submits the job and follows its log; `--resume` takes up a job that is still queued.

    \b
    Examples:
      expspec run spec.yaml
      expspec run spec.yaml --run-dir runs/first --resume
      expspec run spec.yaml --target sites/cluster.yaml
    """
    from expspec import api
    from expspec.cli import caches, launching, slurm
    from expspec.plan import resume as resuming
    from expspec.plan.folder import write_bundle
    from expspec.plan.validation import describe, validate
    from expspec.render.bundle import bundle_files
    from expspec.render.templating import slug

    try:
        contract = api.load(spec, target=target)
        launching.require_launchable(contract.spec)
        caches.use_caches_of(contract.spec)
        draft, report = validate(contract, offline=offline)
        if report.verdict == "fail" or draft.batch is None:
            finish(report, as_json, verbose)
        caches.require_prefetched(contract)
        run_dir = run_dir or _default_folder(slug(contract.spec.name), resume)
        queued = slurm.queued_job(run_dir, resume)
        record = None if queued else resuming.earlier_launches(run_dir, resume)
        if record is not None:
            resuming.require_same(record, contract, draft.batch)
        if record is not None and not record.finished:
            resuming.last_whole_checkpoint(record)
    except Refusal as refusal:
        finish(Report(refusal.findings), as_json)
    outcome = None
    if queued:
        outcome = launching.follow(contract, run_dir, queued)
    elif record is not None and record.finished:
        print(f"The run in {shown(run_dir)} is finished; there is nothing to resume.", file=sys.stderr)
    else:
        write_bundle(run_dir / BUNDLE, bundle_files(draft, run_dir / BUNDLE))
        _show_warnings(report)
        print(f"Launching in {shown(run_dir)}: {describe(draft)}.", file=sys.stderr)
        outcome = launching.launch(contract, run_dir, resume=resume, offline=offline)
    finish(outcome or api.verify(contract, run_dir, progress=True), as_json, verbose)


def _show_warnings(report: Report) -> None:
    """The verdict repeats them, but by then the time is spent."""
    from expspec.report.text import finding_text, make_console

    console = make_console(sys.stderr)
    for finding in report.findings:
        if finding.status == "warn":
            console.print(finding_text(finding), end="\n\n")


def _default_folder(name: str, resume: bool) -> Path:
    """The first of NAME, NAME-2, … that holds no run or, to resume, the last that does."""
    from expspec.plan.resume import SLURM_JOB

    folders = (RUNS / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    latest = None
    for folder in folders:
        if not folder.exists() or (folder.is_dir() and all(entry.name == BUNDLE for entry in folder.iterdir())):
            break
        latest = folder if (folder / RECORD).exists() or (folder / SLURM_JOB).exists() else latest
    return latest if resume and latest else folder
