import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from expspec.cli.output import Json, finish
from expspec.core.findings import Report, Table
from expspec.core.text import display_path, duration, pluralize

if TYPE_CHECKING:
    from expspec.bundle.listing import ListedRun

_COLUMNS = ("run", "state", "verdict", "step", "effective", "last progress", "digest", "")


def command(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Where to look. Default: runs, or else this folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the runs in a folder, going or ended, with their progress and their saved verdicts.

    \b
    Examples:
      expspec ls
      expspec ls runs/my-study --json
    """
    from expspec.bundle.listing import list_runs
    from expspec.report.text import make_console, safe, table_text

    folder = folder or Path("runs" if Path("runs").is_dir() else ".")
    runs = list_runs(folder)
    summary = f"{pluralize(len(runs), 'run')} in {display_path(folder)}"
    if as_json:
        finish(Report([], f"{summary}.", details={"runs": [asdict(run) for run in runs]}), as_json)
    table = Table(summary, _COLUMNS, [_row(run) for run in runs])
    make_console(sys.stdout).print(table_text(table) if runs else safe(f"No runs in {display_path(folder)}."))


def _row(run: "ListedRun") -> tuple[object, ...]:
    step = f"{run.step:,}/{run.planned_steps:,}" if run.planned_steps else run.step
    age = None if run.seconds_since_progress is None else f"{duration(run.seconds_since_progress)} ago"
    verdict = None if run.state in ("queued", "starting", "running") else run.verdict
    if run.purpose != "run":
        verdict = f"({run.purpose})"
    cause = (run.cause or "").partition("\n")[0]
    cause = cause if len(cause) <= 80 else f"{cause[:79]}…"
    return run.path, run.state, verdict, step, run.updates.effective, age, run.digest, cause
