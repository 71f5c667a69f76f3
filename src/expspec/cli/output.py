"""The options that commands share, and printing their results."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Report
from expspec.core.jsonio import dumps

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Also show the checks that passed.")]
Offline = Annotated[
    bool, typer.Option("--offline", help="Use no network. Checks that need a download run when the job starts.")
]
TargetFile = Annotated[
    Path | None,
    typer.Option("--target", metavar="FILE", help="A cluster's target file, which overrides the spec's `target`."),
]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="PATH=VALUE", help="Override a field, as in train.steps=100; the value is YAML. Repeatable."
    ),
]


def finish(report: Report, as_json: bool, verbose: bool = False) -> NoReturn:
    """Print the report and exit with its verdict."""
    show(report, as_json, verbose)
    raise typer.Exit(report.exit_code)


def show(report: Report, as_json: bool, verbose: bool = False) -> None:
    if as_json:
        print(dumps(report.to_json(), indent=2))
    else:
        from expspec.report.text import print_report

        print_report(report, sys.stdout, verbose=verbose)
    _annotate(report.findings)


def print_error(error: ExpspecError, as_json: bool) -> None:
    from expspec.report.text import finding_text, make_console

    if as_json:
        print(dumps(Report(error.findings, summary=str(error)).to_json(), indent=2))
    console = make_console(sys.stderr)
    for index, finding in enumerate(error.findings):
        if index:
            console.print()
        console.print(finding_text(finding))
    _annotate(error.findings)


def _annotate(findings: Iterable[Finding]) -> None:
    """Under GitHub Actions, mark each error and warning at its line. The runner reads standard error too."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    for finding in findings:
        if level := {"fail": "error", "warn": "warning", "unverified": "warning"}.get(finding.status):
            place = {"file": finding.file, "line": finding.line, "col": finding.column, "title": finding.rule}
            properties = ",".join(
                f"{key}={_escape(str(value)).replace(':', '%3A').replace(',', '%2C')}"
                for key, value in place.items()
                if value is not None
            )
            message = "\n".join(filter(None, [finding.message, finding.fix]))
            print(f"::{level} {properties}::{_escape(message)}", file=sys.stderr)


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
