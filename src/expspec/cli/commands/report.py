from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.publishing import BaseCopy, SpecToVerify
from expspec.core.errors import ExpspecError
from expspec.core.text import display_path
from expspec.record.names import RECORD


def command(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN_DIR...",
            help="One run, or any folder or log that `audit` reads; or runs and a study file, as for `compare`.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    spec: SpecToVerify = None,
    base: BaseCopy = None,
    vary: Annotated[list[str] | None, typer.Option(metavar="FIELD", help="For a study: as for `compare`.")] = None,
    scores: Annotated[Path | None, typer.Option(metavar="FILE", help="For a study: as for `compare`.")] = None,
    scorer: Annotated[str | None, typer.Option(metavar="NAME", help="For a study: as for `compare`.")] = None,
) -> None:
    """Write a self-contained HTML report of a run, a log or a study. Exits with 0, whatever the verdict.

    \b
    Examples:
      expspec report runs/first --out report.html
      expspec report outputs/trainer_state.json --out report.html
      expspec report study.yaml runs/my-study --out study.html
    """
    from expspec.record.reader import read_record
    from expspec.report import page
    from expspec.report.audited import AuditedRun
    from expspec.report.health import counted, health_warnings
    from expspec.report.rendering import require_writable, write_page
    from expspec.report.run_summary import RunSummary
    from expspec.spec.study import is_study
    from expspec.study.compare import compare

    require_writable(out)
    is_folder_of_runs = not (runs[0] / RECORD).exists() and any(runs[0].glob(f"*/{RECORD}"))
    if len(runs) > 1 or vary or scores or scorer or is_folder_of_runs or is_study(runs[0]):
        if spec or base:
            raise ExpspecError("`--spec` and `--base` are for the report of one run.", fix="Leave them out.")
        report = compare(runs, vary or (), scores=scores, scorer=scorer)
        content = page.study_page(report)
    elif (record := read_record(runs[0])) and record.has_plan:
        run = RunSummary.of(runs[0], spec, base=base, progress=True)
        report, content = run.report, page.run_page(run)
    else:
        audited = AuditedRun.of(runs[0], spec, base=base)
        report, content = audited.report, page.audit_page(audited)
    write_page(out, content)
    health = f", with {counted(warnings)}" if (warnings := health_warnings(report.findings)) else ""
    print(f"Wrote {display_path(out)}. The verdict in it is {report.verdict.upper()}{health}.")
