"""One self-contained HTML page for a run or a study. It has no script, and every value in it is escaped."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from expspec.bundle.templating import template_folder
from expspec.core.findings import Report, Table
from expspec.core.jsonio import write_atomic
from expspec.core.version import __version__
from expspec.features.evaluation.intervals import Estimate
from expspec.features.evaluation.summaries import Summary, tables_of
from expspec.record.names import RECORD
from expspec.record.reader import Record, read_record
from expspec.report import charts, layers
from expspec.report.publishing import require_no_secret, require_overwritable, without_paths
from expspec.report.run_summary import RunSummary
from expspec.report.text import cell, safe
from expspec.verify.weights.evidence import share

GENERATOR_TAG = b'<meta name="generator" content="expspec'
MAX_ANSWERS = 20
MAX_ANSWER_LENGTH = 2000
_ORDER = ("fail", "unverified", "warn", "deferred")


def require_writable(out: Path) -> None:
    require_overwritable(out, lambda content: GENERATOR_TAG in content[:1000])


def write_page(out: Path, page: str) -> None:
    require_writable(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(out, page)


def run_page(run: RunSummary) -> str:
    spec, report, steps = run.contract.spec, run.report, run.record.steps
    held_out = [_held_out(series) for series in run.series]
    placed = [table for part in held_out for table in part["tables"]]
    tables = [table for table in report.tables if table.rows and table.title not in {t.title for t in placed}]
    grids, largest = layers.grids(report.details.get("tensors", {}))
    return _render(
        "report-run.html",
        report,
        name=spec.name,
        description=run.masked(spec.description),
        claim=run.claim,
        figures=_figures(run),
        curves=charts.curves(steps, _resumes(run.record)) if steps else [],
        causes=Counter(step.cause or "no effective update" for step in steps if not step.effective).most_common(),
        held_out=held_out,
        grids=grids,
        largest=f"{largest:.3g}",
        weights=[table for table in tables if table.columns[0] == "component"],
        contract=[table for table in tables if table.columns[0] == "field"],
        tables=[table for table in tables if table.columns[0] not in ("component", "field")] + [inputs_table(run)],
        footer=[f"digest {report.digest}", *(f"{name} {version}" for name, version in run.software.items())],
    )


def study_page(report: Report) -> str:
    """Render the page for a report from `compare`."""
    details = report.details
    study = details["study"] or {"name": f"Runs that vary {', '.join(details['vary'])}", "description": ""}
    places = [(Path(run), arm["name"]) for arm in details["arms"] for run in arm["runs"]]
    places += [(Path(run), "left out") for run in details["left_out"]]
    runs = []
    for folder, arm in places:
        if (folder / RECORD).is_file() and (record := read_record(folder)):
            drawn = charts.curves(record.steps, _resumes(record))[:1] if record.steps else []
            runs.append({"name": folder.resolve().name, "arm": arm, "updates": record.updates, "curves": drawn})
    scores = [(arm["name"], Estimate(**arm["score"])) for arm in details["arms"] if arm["score"]]
    report = without_paths(report, [folder.parent for folder, _ in places])
    return _render(
        "report-study.html",
        report,
        name=study["name"],
        description=study["description"],
        figures=[
            ("arms", str(len(details["arms"])), f"varying {', '.join(details['vary'])}"),
            ("runs compared", str(sum(arm != "left out" for _, arm in places)), f"{len(details['left_out'])} left out"),
            ("confounds", str(len(details["confounds"])), "other differences between arms"),
            (
                "best arm",
                "confounded" if details["confounds"] else details["winner"] or "unresolved",
                "on held-out data",
            ),
        ],
        scores=charts.intervals(scores),
        tables=list(report.tables),
        runs=runs,
        footer=[f"expspec {__version__}"],
    )


def inputs_table(run: RunSummary) -> Table:
    declared = [key for key in ("rows", "origin", "licence", "labeller") if any(key in item for item in run.inputs)]
    rows = [
        (
            item["field"],
            " ".join(filter(None, [item["name"], item.get("file")])),
            item.get("revision") or item.get("sha256", ""),
            *(item.get(key, "") for key in declared),
        )
        for item in run.inputs
    ]
    return run.portable(Table("Inputs", ("input", "source", "pin", *declared), rows))


def _figures(run: RunSummary) -> list[tuple[str, str, str]]:
    updates, weights = run.record.updates, run.report.weights
    figures = [("effective updates", f"{updates.effective:,} of {updates.steps:,}", f"{updates.applied:,} applied")]
    if weights:
        elements = f"{share(weights.changed_elements, weights.elements)} of {weights.elements:,} elements"
        figures.append(("tensors changed", f"{weights.changed_tensors:,} of {weights.tensors:,}", elements))
    else:
        figures.append(("tensors changed", "unknown", "no weights were compared"))
    if final := next((final for final in run.finals if final.gain), None):
        mean, _, interval = (final.gain.text(signed=True) if final.gain else "").partition(" ")
        figures.append((f"held-out gain in {final.scorer}", mean, f"95% interval {interval}" if interval else ""))
    else:
        figures.append(("held-out gain", "not measured", "needs scores at the first and last step"))
    if gates := run.report.details.get("gates"):
        figures.append(("serving gates", gates["status"], str(gates.get("hardware", {}).get("device", ""))))
    return figures


def _held_out(series: Sequence[Summary]) -> dict[str, Any]:
    first, last = series[0], series[-1]
    ends = [first, last] if len(series) > 1 else [last]
    by_id = [{item.id: item for item in end.items} for end in ends]
    answered = [item.id for item in last.items if item.completion is not None]
    rows = []
    for name in answered[:MAX_ANSWERS]:
        items = [own.get(name) for own in by_id]
        rows.append((name, [(item.score, _truncate(item.completion or "")) if item else (None, "") for item in items]))
    return {
        "chart": charts.scores_chart(f"Held-out {last.scorer}", [(summary.step, summary.pooled) for summary in series]),
        "tables": list(tables_of(series)),
        "steps": [end.step for end in ends],
        "answers": rows,
        "answered": len(answered),
    }


def _truncate(text: str) -> str:
    return text if len(text) <= MAX_ANSWER_LENGTH else text[:MAX_ANSWER_LENGTH] + "…"


def _resumes(record: Record) -> list[int]:
    return [step for segment in record.segments if (step := segment.resumed_from)]


def _render(template: str, report: Report, **values: Any) -> str:
    values |= {
        "verdict": report.verdict,
        "summary": report.summary,
        "problems": [finding for status in _ORDER for finding in report.findings if finding.status == status],
        "passed": [finding for finding in report.findings if finding.status == "pass"],
    }
    require_no_secret(values, "report")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template_folder()),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"cell": cell, "prose": _prose}
    return safe(environment.get_template(f"{template}.j2").render(version=__version__, **values)) + "\n"


def _prose(text: str) -> Markup:
    """Escape a message, and set text in backticks as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))
