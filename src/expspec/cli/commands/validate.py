from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Offline, Set, TargetFile, Verbose, finish, show
from expspec.core.errors import ExpspecError
from expspec.core.findings import Report
from expspec.core.text import pluralize


def command(
    specs: Annotated[list[Path], typer.Argument(metavar="SPEC...", help="One or more spec files.")],
    offline: Offline = False,
    target: TargetFile = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run every check that is possible before launch.

    \b
    Examples:
      expspec validate spec.yaml
      expspec validate specs/*.yaml --offline
    """
    from expspec import api

    if len(specs) == 1:
        finish(api.validate(specs[0], offline=offline, target=target, overrides=overrides or ()), as_json, verbose)
    reports, unreadable = [], False
    for index, spec in enumerate(specs):
        try:
            report = api.validate(spec, offline=offline, target=target, overrides=overrides or ())
        except ExpspecError as error:
            report, unreadable = Report(error.findings), True
        reports.append(report)
        if not as_json:
            print(end="\n" if index else "")
            show(replace(report, summary=f"{spec}  {report.summary}"), False, verbose)
    invalid = sum(report.verdict == "fail" for report in reports)
    results = [{"file": str(s), "verdict": r.verdict, "digest": r.digest} for s, r in zip(specs, reports, strict=True)]
    findings = [finding for report in reports for finding in report.findings]
    combined = Report(findings, f"{invalid} of {pluralize(len(specs), 'spec')} invalid.", details={"specs": results})
    if as_json:
        show(combined, True)
    raise typer.Exit(2 if unreadable else combined.exit_code)
