"""The contents of the HTML report of a run, of another trainer's run or log, and of a study."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from expspec.core.findings import Report, Table
from expspec.core.text import pluralize
from expspec.core.version import __version__
from expspec.features.evaluation.intervals import Estimate
from expspec.features.evaluation.summaries import Summary, tables_of
from expspec.record.names import RECORD
from expspec.record.reader import Record, read_record
from expspec.record.samples import RolloutSample
from expspec.record.series import Series
from expspec.report import charts, layers
from expspec.report.audited import AuditedRun
from expspec.report.completions import own_samples
from expspec.report.curves import training_charts
from expspec.report.health import health_warnings
from expspec.report.publishing import without_paths
from expspec.report.rendering import render_page
from expspec.report.run_summary import RunSummary
from expspec.verify.steps.from_record import recorded_series
from expspec.verify.steps.trends import TRENDS_TITLE
from expspec.verify.weights.evidence import share

MAX_ANSWERS = 20
MAX_ANSWER_LENGTH = 2000
_ACCEPTED_TITLE = "Accepted warnings"

Figure = tuple[str, str, str]
"""A label, a value and a note."""


def run_page(run: RunSummary) -> str:
    spec, report, series = run.contract.spec, run.report, recorded_series(run.record)
    held_out = [_held_out(scores) for scores in run.series]
    placed = {table.title for part in held_out for table in part["tables"]}
    tables = [*(table for table in report.tables if table.title not in placed), inputs_table(run)]
    return render_page(
        "report-run.html",
        report,
        name=spec.name,
        description=run.masked(spec.description),
        claim=run.claim,
        figures=[*_figures(report, series), *_result_figures(run)],
        held_out=held_out,
        footer=[f"digest {report.digest}", *(f"{name} {version}" for name, version in run.software.items())],
        **_training(report, series, run.record, own_samples(run.run_dir, series)),
        **_evidence(report, tables),
    )


def audit_page(run: AuditedRun) -> str:
    return render_page(
        "report-audit.html",
        run.report,
        name=run.name,
        description="",
        figures=list(_figures(run.report, run.series)),
        footer=[f"expspec {__version__}"],
        **_training(run.report, run.series, run.record, run.samples),
        **_evidence(run.report, run.report.tables),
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
            drawn = training_charts(recorded_series(record), resumes=_resumes(record))[:1]
            runs.append({"name": folder.resolve().name, "arm": arm, "updates": record.updates, "curves": drawn})
    scores = [(arm["name"], Estimate(**arm["score"])) for arm in details["arms"] if arm["score"]]
    report = without_paths(report, [folder.parent for folder, _ in places])
    return render_page(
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


def _training(
    report: Report, series: Series | None, record: Record | None, samples: Sequence[RolloutSample]
) -> dict[str, Any]:
    resumes = _resumes(record) if record else []
    dead = [step for step in (series.steps if series else ()) if step.effective is False]
    return {
        "curves": training_charts(series, health_warnings(report.findings), resumes) if series else [],
        "numbered": series is None or series.numbered,
        "causes": Counter(step.cause or "no effective update" for step in dead).most_common(),
        "samples": [sample.model_dump() for sample in samples if sample.completions],
    }


def _evidence(report: Report, tables: Sequence[Table]) -> dict[str, Any]:
    """The tables, by the section that shows them. Accepted warnings are shown with the other health warnings."""
    sections: dict[str, list[Table]] = {"trends": [], "weights": [], "contract": [], "tables": []}
    for table in tables:
        if table.rows and table.title != _ACCEPTED_TITLE:
            section = {"component": "weights", "field": "contract"}.get(table.columns[0], "tables")
            sections["trends" if table.title == TRENDS_TITLE else section].append(table)
    grids, largest = layers.grids(report.details.get("tensors", {}))
    return {"grids": grids, "largest": f"{largest:.3g}", **sections}


def _figures(report: Report, series: Series | None) -> Iterator[Figure]:
    updates, weights = report.updates, report.weights
    if updates and updates.effective is not None:
        applied = "estimated from the log" if updates.applied is None else f"{updates.applied:,} applied"
        yield "effective updates", f"{updates.effective:,} of {updates.steps:,}", applied
    elif series:
        steps = f"{series.steps_taken:,}" if series.numbered else "unknown"
        yield "steps", steps, pluralize(len(series.steps), "log entry", "log entries")
    if series and series.steps:
        warnings = health_warnings(report.findings)
        others = sum(finding.status == "warn" and finding not in warnings for finding in report.findings)
        accepted = sum(bool(finding.accepted) for finding in warnings)
        notes = [
            f"{accepted} accepted" if accepted else "",
            f"and {pluralize(others, 'other warning')}" if others else "",
        ]
        usual = "listed below" if warnings else "no health rule fired"
        yield "health warnings", str(len(warnings)), ", ".join(filter(None, notes)) or usual
    if weights:
        elements = f"{share(weights.changed_elements, weights.elements)} of {weights.elements:,} elements"
        yield "tensors changed", f"{weights.changed_tensors:,} of {weights.tensors:,}", elements
    else:
        yield "tensors changed", "unknown", "no weights were compared"


def _result_figures(run: RunSummary) -> Iterator[Figure]:
    """The held-out gain, in a score other than the training reward if there is one, and the serving gates."""
    compared = [(final, final.gain) for final in run.finals if final.gain]
    if compared:
        final, gain = min(compared, key=lambda pair: pair[0].training_reward)
        mean, _, interval = gain.text(signed=True).partition(" ")
        yield (
            f"{final.title.removeprefix('Held-out ')}, held-out gain",
            mean,
            f"95% interval {interval}" if interval else "",
        )
    else:
        yield "held-out gain", "not measured", "needs scores at the first and last step"
    if gates := run.report.details.get("gates"):
        yield "serving gates", gates["status"], str(gates.get("hardware", {}).get("device", ""))


def _held_out(series: Sequence[Summary]) -> dict[str, Any]:
    first, last = series[0], next((summary for summary in series if summary.exported), series[-1])
    ends = [first, last] if last is not first else [last]
    by_id = [{item.id: item for item in end.items} for end in ends]
    answered = [item.id for item in last.items if item.completion is not None]
    rows = []
    for name in answered[:MAX_ANSWERS]:
        items = [own.get(name) for own in by_id]
        rows.append((name, [(item.score, _truncate(item.completion or "")) if item else (None, "") for item in items]))
    return {
        "chart": charts.scores_chart(last.title, [(summary.step, summary.pooled) for summary in series]),
        "title": last.title,
        "caveats": last.caveats,
        "tables": list(tables_of(series)),
        "steps": [end.step for end in ends],
        "answers": rows,
        "answered": len(answered),
    }


def _truncate(text: str) -> str:
    return text if len(text) <= MAX_ANSWER_LENGTH else text[:MAX_ANSWER_LENGTH] + "…"


def _resumes(record: Record) -> list[int]:
    return [step for segment in record.segments if (step := segment.resumed_from)]
