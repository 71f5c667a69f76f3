"""What `audit` takes from a run record. It is imported only for a folder that has one."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Updates, verdict_of
from expspec.core.text import display_path, join_words, pluralize
from expspec.record.events import Begin, Checkpoint, Export, Stop
from expspec.record.reader import Record
from expspec.verify.audit.course import HAS_SIGNAL, RAN_THROUGH, Course, ending_findings, signal_findings
from expspec.verify.audit.entries import number
from expspec.verify.audit.logs import LOG_READABLE
from expspec.verify.audit.signal import Cause, Signal
from expspec.verify.audit.statistics import log_statistics, loss_findings

# Rules of `verify`, each with the one under which `audit` says the same.
_SAME_AS = {"updates-effective": HAS_SIGNAL.id, "record-whole": LOG_READABLE.id, "job-completes": RAN_THROUGH.id}


def judge_record(record: Record, until: int | None) -> Course:
    """The recorded steps, up to a checkpoint's where `until` is given."""
    steps = [step for step in record.steps if until is None or step.step <= until]
    causes = Counter(Cause(step.cause or "no cause was recorded") for step in steps if not step.effective)
    signal = Signal(effective=len(steps) - causes.total(), causes=causes)
    file, phrase = (
        display_path(record.path),
        f"{signal.effective:,} of {pluralize(len(steps), 'step')} had an effective update",
    )
    findings = [*signal_findings(signal, len(steps), phrase, file), *ending_findings(steps, True, file)]
    findings += loss_findings(steps)
    if gap := _gap(record, [step.step for step in steps], until):
        line = record.damaged[0] if record.damaged else None
        findings.append(LOG_READABLE.unverified(gap, file=file, line=line, fix="Copy the record again."))
    if until is None and not record.finished:
        stop = record.segments[-1].last(Stop) if record.segments else None
        if stop:
            findings.append(RAN_THROUGH.fail(f"The run was stopped: {stop.message}", file=file))
        elif record.has_plan:
            message = (
                f"The record ends after {pluralize(len(steps), 'step')}, without an export: the run has not finished."
            )
            findings.append(RAN_THROUGH.unverified(message, file=file))
        if not steps and (stop or record.has_plan or record.damaged):
            findings = [finding for finding in findings if finding.rule != HAS_SIGNAL.id]
    if until is None and record.has_plan:
        findings = _agreeing_with_verify(record, findings)
    begin = record.last(Begin)
    table, details = log_statistics(steps, number(begin.observed.get("train.max_grad_norm")) if begin else None)
    updates = Updates(len(steps), sum(step.applied for step in steps), signal.effective)
    return Course(findings, phrase, updates, [table] if table.rows else [], details)


def saved_hashes(record: Record, step: int | None) -> dict[str, str | None]:
    """The hashes of the export or of a checkpoint, without the optimizer state, which people delete to save space."""
    if step is None:
        return dict(export.files) if (export := record.last(Export)) else {}
    files = next((event.files for event in reversed(record.events(Checkpoint)) if event.step == step), {})
    return {name: file.sha256 for name, file in files.items() if name.endswith((".safetensors", ".json", ".jinja"))}


def launched_base(record: Record) -> Path | None:
    """The run's starting model, also where its project has moved: a true copy, or else an altered one."""
    from expspec.plan.plan import plan_from_json
    from expspec.verify.checks.export import starting_model
    from expspec.verify.context import RunContext

    try:
        plan = plan_from_json(record.segments[-1].start.plan, record.path)
    except ExpspecError:
        return None
    true_copy, altered = starting_model(RunContext(plan.contract, plan, record))
    return true_copy or altered


def _gap(record: Record, numbers: list[int], until: int | None) -> str | None:
    if record.damaged:
        return (
            f"{pluralize(len(record.damaged), 'line')} of the record cannot be read: "
            f"{join_words(record.damaged, 'and')}."
        )
    # The callback may have been added to a script that then resumed.
    first = 1 if record.has_plan else 1 + min((s.resumed_from or 0 for s in record.segments), default=0)
    ends_early = bool(numbers) and record.has_plan and until not in (None, numbers[-1])
    if numbers != list(range(first, first + len(numbers))) or ends_early:
        return "The record lacks some of its steps, or has them twice."
    return None


def _agreeing_with_verify(record: Record, findings: list[Finding]) -> list[Finding]:
    """`verify` is the judge of a launched run's record. These findings keep their rules, and get its verdict."""
    from expspec.verify.run import record_problems

    problems = record_problems(record)
    if verdict_of(problems) != "fail":
        findings = [replace(f, status="unverified") if f.status == "fail" else f for f in findings]
    said = {(finding.rule, finding.status) for finding in findings}
    stops = {event.message for event in record.segments[-1].events(Stop) if (RAN_THROUGH.id, "fail") in said}
    more = [f for f in problems if (_SAME_AS.get(f.rule, f.rule), f.status) not in said and f.message not in stops]
    return [*findings, *more]
