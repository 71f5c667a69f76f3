"""Auditing a run record. Imported only for a folder that has one, because the record's models are slow to import."""

from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, verdict_of
from expspec.core.rules import Rule
from expspec.core.text import display_path, pluralize
from expspec.plan.expectations import SIGNAL_SEEN
from expspec.record.events import Checkpoint, Export, Noted, Stop
from expspec.record.reader import Record
from expspec.verify.audit.steps import HAS_SIGNAL, StepEvidence, audit_series
from expspec.verify.steps.from_log import LOG_READABLE
from expspec.verify.steps.from_record import recorded_series

RUN_FINISHED = Rule(
    "record-shows-end",
    reason="A run that was stopped or crashed did only a part of its training, even if that part looks healthy.",
    fix="Fix the error that stopped the run, or continue it with `expspec run --resume`.",
)

# The id under which `audit` reports each of these rules of `verify`.
_AUDIT_IDS = {"updates-effective": HAS_SIGNAL.id, "record-whole": LOG_READABLE.id, "job-completes": RUN_FINISHED.id}


def audit_record(record: Record, until: int | None) -> StepEvidence:
    """Check the steps up to the checkpoint at step `until` or, without one, the whole run."""
    series = recorded_series(record, until)
    evidence = audit_series(series)
    if until is not None:
        return evidence
    findings, file = list(evidence.findings), display_path(record.path)
    noted = {event.finding.message: event.finding.restored() for event in record.events(Noted)}
    findings += [finding for finding in noted.values() if finding.rule == SIGNAL_SEEN.id]
    if not record.finished:
        stop = record.segments[-1].last(Stop) if record.segments else None
        if stop:
            findings.append(RUN_FINISHED.fail(f"The run was stopped: {stop.message}", file=file))
        elif record.has_plan:
            steps = pluralize(series.steps_taken, "step")
            message = f"The record ends after {steps}, without an export: the run has not finished."
            findings.append(RUN_FINISHED.unverified(message, file=file))
        if not series.steps and (stop or record.has_plan or record.damaged):
            findings = [finding for finding in findings if finding.rule != HAS_SIGNAL.id]
    return replace(evidence, findings=_with_verify_problems(record, findings) if record.has_plan else findings)


def saved_hashes(record: Record, step: int | None) -> dict[str, str | None] | None:
    """The hashes of the export or of a checkpoint, without the optimizer state, which people delete to save space."""
    if step is None:
        return dict(export.files) if (export := record.last(Export)) else None
    files = next((event.files for event in reversed(record.events(Checkpoint)) if event.step == step), {})
    return {
        name: file.sha256 for name, file in files.items() if name.endswith((".safetensors", ".json", ".jinja"))
    } or None


def launched_base(record: Record, named: Path | None = None) -> tuple[Path | None, Path | None]:
    """`starting_model` for a run's own spec, which is how `verify` finds and checks the base."""
    from expspec.verify.checks.export import starting_model
    from expspec.verify.launched import own_context

    try:
        context = own_context(record, named)
    except ExpspecError:
        return None, None
    return starting_model(context)


def _with_verify_problems(record: Record, findings: list[Finding]) -> list[Finding]:
    """Add what the other checks of `verify` find in the record, so that both commands give the same verdict."""
    from expspec.verify.launched import record_problems

    problems = record_problems(record)
    if verdict_of(problems) != "fail":
        findings = [replace(f, status="unverified") if f.status == "fail" else f for f in findings]
    reported = {(finding.rule, finding.status) for finding in findings}
    stops = {event.message for event in record.segments[-1].events(Stop) if (RUN_FINISHED.id, "fail") in reported}
    new = [f for f in problems if (_AUDIT_IDS.get(f.rule, f.rule), f.status) not in reported]
    return [*findings, *(finding for finding in new if finding.message not in stops)]
