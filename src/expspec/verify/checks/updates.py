"""Checks that the run made effective updates, reached its last step, and left a complete record."""

import time
from collections.abc import Iterator
from itertools import takewhile

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path, duration
from expspec.plan.expectations import EFFECTIVE, JOB_RUNS, EarlyStopping, main_cause
from expspec.plan.retries import how_to_resume
from expspec.plan.stalls import NO_STALL
from expspec.record.events import Export, Noted, Pause, Stop
from expspec.record.series import Series
from expspec.record.stacks import whereabouts
from expspec.record.writer import is_running
from expspec.spec.expect import Expect
from expspec.verify.context import Result, RunContext, check
from expspec.verify.health import check_health
from expspec.verify.steps.rules import RuleNames, check_complete, check_ends_finite, check_updates
from expspec.verify.steps.signal import count_signal
from expspec.verify.steps.statistics import training_statistics
from expspec.verify.weights.checksums import check_listed

ENOUGH_EFFECTIVE = Rule(
    "enough-steps-effective",
    reason="If most steps have no training signal, the run is in effect much shorter than its spec says.",
    fix="Use data or a reward on which completions differ more often, or train for fewer steps.",
)
RECORD_COMPLETE = Rule(
    "record-whole",
    reason="Every check relies on the record. An incomplete last line after a crash is harmless, but any other gap "
    "may hide steps.",
    fix="Restore record.jsonl from where the job wrote it.",
)
VERIFY_NAMES = RuleNames(EFFECTIVE, ENOUGH_EFFECTIVE, RECORD_COMPLETE, no_update="No update happened")


@check(order=0)
def stops(context: RunContext) -> Iterator[Finding]:
    """Report why the last launch was stopped, once, even if several ranks wrote the same reason."""
    yield from {event.message: event.finding.restored() for event in context.record.segments[-1].events(Stop)}.values()


@check(order=10)
def updates_effective(context: RunContext) -> Iterator[Result]:
    series, stop = context.series, context.stop
    if not series.steps or (stop and stop.rule == EFFECTIVE.id):
        return
    signal = count_signal(series)
    yield from check_updates(series, signal, VERIFY_NAMES, context.spec.expect, finished=context.record.finished)
    if signal.effective and not stop:
        yield from _stalls(series, context.spec.expect)
    if not stop:
        yield from (finding for finding in check_ends_finite(series) if finding.status == "fail")


def _stalls(series: Series, expect: Expect) -> Iterator[Finding]:
    """Replay the job's early stopping, so that `max_stall` applies even if the run was launched without it."""
    early_stopping = EarlyStopping(expect.model_copy(update={"patience": len(series.steps) + 1}))
    if stalled := next(filter(None, map(early_stopping.see, series.steps)), None):
        yield stalled
        return
    idle = list(takewhile(lambda step: not step.effective, reversed(series.steps)))
    if len(idle) >= expect.patience:
        message = f"No update happened after step {idle[-1].step - 1}: {main_cause(step.cause for step in idle)}."
        yield NO_STALL.warn(message, fix="Train for fewer steps, or set `expect.max_stall` to stop such a run.")


def ended_by_callback(context: RunContext, step: int) -> bool:
    """Whether one of the user's callbacks ended the training at this step."""
    noted = (event.finding for event in context.record.events(Noted))
    return any(finding.rule == JOB_RUNS.id and finding.observed == step for finding in noted)


@check(order=20)
def job_completes(context: RunContext) -> Iterator[Finding]:
    record, last = context.record, context.record.segments[-1]
    done = context.steps[-1].step if context.steps else 0
    planned = context.begin.steps if context.begin else context.launched.steps
    where = f"step {done:,} of {planned:,}" if planned else f"step {done:,}"
    place, _ = whereabouts(context.run_dir, record.inputs.code)
    resume = how_to_resume(context.launched.spec, context.run_dir)
    if export := record.last(Export):
        if context.begin and context.launched.spec.eval and context.launched.spec.eval.selects:
            return  # the held-out scores decide where such a run ends, and the evaluation feature checks that
        if export.step == done and ended_by_callback(context, done):
            return  # the user's callback ended the run there, and that warning is reported
        if export.step == done == planned:
            yield JOB_RUNS.ok(f"The model is that of the final step, {done:,}.", expected=planned, observed=done)
        else:
            message = f"The exported model is that of step {export.step:,}, and the record ends at {where}."
            yield JOB_RUNS.fail(message, fix="Launch the run again.", expected=planned, observed=export.step)
    elif last.last(Pause):
        yield JOB_RUNS.unverified(f"The run was asked to stop, and saved {where}.", fix=resume)
    elif is_running(context.run_dir):
        age = duration(time.time() - record.path.stat().st_mtime)
        message = f"The run is still going, at {where}; its last progress was {age} ago. {place}"
        yield JOB_RUNS.unverified(message.strip(), fix="Verify it when it has ended.")
    elif not context.stop and place:
        message = f"The job hung after {where}, and ended without saving its model. {place}"
        yield JOB_RUNS.fail(message, fix=resume, expected=planned, observed=done)
    elif not context.stop:
        message = f"The job ended at {where} without saving its model, as if it was killed or ran out of memory."
        yield JOB_RUNS.fail(message, fix=resume, expected=planned, observed=done)


@check(order=25)
def record_complete(context: RunContext) -> Iterator[Finding]:
    record, pinned = context.record, context.launched.spec.model.sha256
    gaps, recorded = list(check_complete(context.series, VERIFY_NAMES)), record.inputs.hashes.get("model")
    yield from gaps
    if context.steps and not gaps and (not recorded or (pinned and recorded != pinned)):
        message = "The record lacks the hash of the starting model."
        yield RECORD_COMPLETE.unverified(message, file=display_path(record.path))
    yield from check_listed(record.path)


@check(order=60)
def job_findings_and_health(context: RunContext) -> Iterator[Result]:
    yield from {
        (f.rule, f.message): f for f in (event.finding.restored() for event in context.record.events(Noted))
    }.values()
    if context.steps:
        yield from check_health(context.series)
        table, statistics = training_statistics(context.series)
        yield table
        yield {"statistics": statistics}
