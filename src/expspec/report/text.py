"""A report as text for a terminal. Users' text is never read as markup, and control characters are made visible."""

import os
import re
from collections.abc import Iterable
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from expspec.core.findings import Finding, Report, Table, first_problem
from expspec.core.jsonio import dumps

_LABELS = {"fail": "error", "warn": "warning", "pass": "ok"}
_STYLES = {"fail": "bold red", "warn": "yellow", "pass": "green", "unverified": "bold yellow", "deferred": "cyan"}
_ORDER = ("fail", "unverified", "warn", "deferred", "pass")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CELL_WIDTH = 60
_SNIPPET_WIDTH = 110


def print_report(report: Report, file: TextIO | None = None, *, verbose: bool = False) -> None:
    """Print the verdict, the tables, the totals and the findings. Passed checks are shown only if `verbose`."""
    console = make_console(file)
    problem = first_problem(report.findings)
    summary = report.summary or (problem.message.splitlines()[0] if problem else "")
    console.print(Text.assemble((report.verdict.upper(), _STYLES[report.verdict]), "  ", safe(summary)))
    for table in report.tables:
        console.print()
        console.print(table_text(table))
    if totals := list(_totals(report)):
        console.print()
        console.print("\n".join(totals))
    for finding in sorted(report.findings, key=lambda f: _ORDER.index(f.status)):
        if verbose or finding.status not in ("pass", "deferred"):
            console.print()
            console.print(finding_text(finding, is_headline=finding is problem and finding.message == summary))
    deferred = [(f.field, f.rule, f.message) for f in report.findings if f.status == "deferred"]
    if deferred and not verbose:
        console.print()
        console.print(
            table_text(
                Table(
                    "Checks not yet made" if report.updates else "Checks deferred to the job's start",
                    ("", "", ""),
                    deferred,
                )
            )
        )


def print_warnings(report: Report, file: TextIO) -> None:
    console = make_console(file)
    for finding in report.findings:
        if finding.status == "warn":
            console.print(finding_text(finding), end="\n\n")


def make_console(file: TextIO | None = None) -> Console:
    plain = bool(os.environ.get("NO_COLOR"))
    return Console(
        file=file, markup=False, highlight=False, emoji=False, soft_wrap=True, color_system=None if plain else "auto"
    )


def finding_text(finding: Finding, *, is_headline: bool = False) -> Text:
    """Format one finding. With `is_headline` its message is left out, since the report starts with it."""
    place = ":".join(str(part) for part in (finding.file, finding.line, finding.column) if part is not None)
    text = Text(safe(place) + "  " if place else "")
    text.append(_LABELS.get(finding.status, finding.status), _STYLES[finding.status])
    text.append(f"  {finding.rule}\n")
    if finding.snippet is not None and finding.line is not None:
        gutter = f"{finding.line:>5} | "
        line, indent, width = _excerpt(finding.snippet, (finding.column or 1) - 1, finding.width)
        text.append(f"{gutter}{safe(line)}\n{'| ':>{len(gutter)}}{' ' * indent}")
        text.append("^" * width + "\n", _STYLES[finding.status])
    text.append(safe("\n".join(filter(None, [None if is_headline else finding.message, finding.fix]))))
    text.rstrip()
    return text


def table_text(table: Table) -> Text:
    rows = [[cell(value) for value in row] for row in (table.columns, *table.rows)]
    widths = [max(len(row[i]) for row in rows) for i in range(len(table.columns))]
    lines = ["  " + "  ".join(v.ljust(w) for v, w in zip(row, widths, strict=True)).rstrip() for row in rows]
    text = Text()
    text.append(safe(table.title), "bold")
    if any(table.columns):
        text.append("\n" + safe(lines[0]), "dim")
    return text.append("".join(f"\n{line}" for line in lines[1:]))


def cell(value: Any) -> str:
    """Format a value for a table. Hashes are shortened to 12 digits, and floats to 6."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, dict) and value.keys() & {"sha256", "revision", "builtin", "file"}:  # a source or function
        value = " ".join(part for part in value.values() if isinstance(part, str)) or value
    text = re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,52}\b", r"\1", value if isinstance(value, str) else dumps(value))
    text = safe(text).replace("\n", "\\n")
    return text if len(text) <= _CELL_WIDTH or isinstance(value, str) else text[: _CELL_WIDTH - 1] + "…"


def safe(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _excerpt(line: str, start: int, width: int) -> tuple[str, int, int]:
    """Shorten a long line to the part around the marked text. Returns it with the mark's new start and width."""
    if len(line) > _SNIPPET_WIDTH and start > _SNIPPET_WIDTH // 2:
        cut = min(start - _SNIPPET_WIDTH // 2, len(line) - _SNIPPET_WIDTH)
        line, start = "…" + line[cut + 1 :], start - cut
    if len(line) > _SNIPPET_WIDTH:
        line = line[: _SNIPPET_WIDTH - 1] + "…"
    return line, start, max(1, min(width, len(line) - start))


def _totals(report: Report) -> Iterable[str]:
    if updates := report.updates:
        applied, effective = ("unknown" if n is None else f"{n:,}" for n in (updates.applied, updates.effective))
        yield f"Updates  steps {updates.steps:,}, applied {applied}, effective {effective}"
    if weights := report.weights:
        yield (
            f"Weights  {weights.changed_tensors:,} of {weights.tensors:,} tensors and "
            f"{weights.changed_elements:,} of {weights.elements:,} elements changed; "
            f"max {weights.max_abs:.3g}, L2 {weights.l2:.3g}, non-finite {weights.nonfinite:,}"
        )
    if report.digest:
        yield f"Digest   {report.digest}"
