import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Offline, TargetFile, Verbose, finish
from expspec.core.errors import ExpspecError, Refusal
from expspec.core.findings import Report
from expspec.core.record import BUNDLE, RECORD, read_record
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

    \b
    Examples:
      expspec run spec.yaml
      expspec run spec.yaml --run-dir runs/first --resume
    """
    from expspec import api
    from expspec.cli.launching import launch
    from expspec.plan import resume as resuming
    from expspec.plan.validation import describe, validate
    from expspec.render.bundle import bundle_files, slug, write_bundle

    try:
        contract = api.load(spec, target=target)
        draft, report = validate(contract, offline=offline)
        if report.verdict == "fail" or draft.batch is None:
            finish(report, as_json, verbose)
        run_dir = run_dir or _default_folder(slug(contract.spec.name), resume)
        record = resuming.earlier_launches(run_dir, resume)
        if record is not None:
            resuming.require_same(record, contract, draft.batch)
        if record is not None and not record.finished:
            resuming.last_whole_checkpoint(record)
    except Refusal as refusal:
        finish(Report(refusal.findings), as_json)
    if record is not None and record.finished:
        print(f"The run in {shown(run_dir)} is finished; there is nothing to resume.", file=sys.stderr)
    else:
        write_bundle(run_dir / BUNDLE, bundle_files(draft, run_dir / BUNDLE))
        print(f"Launching in {shown(run_dir)}: {describe(draft)}.", file=sys.stderr)
        status = launch(contract.spec, run_dir, resume=resume, offline=offline)
        after = read_record(run_dir)
        if len(after.segments if after else ()) == len(record.segments if record else ()):
            refused = ExpspecError("The job did not start, for the reason that it printed on standard error.")
            if status == 1:
                finish(Report(refused.findings), as_json)
            raise refused
    finish(api.verify(contract, run_dir, progress=True), as_json, verbose)


def _default_folder(name: str, resume: bool) -> Path:
    """The first of NAME, NAME-2, … that holds no run or, to resume, the last that does."""
    folders = (RUNS / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    latest = None
    for folder in folders:
        if not folder.exists() or all(entry.name == BUNDLE for entry in folder.iterdir()):
            break
        latest = folder if (folder / RECORD).exists() else latest
    return latest if resume and latest else folder
