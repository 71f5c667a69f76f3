"""Did updates happen, and did the job reach its end?"""

import time
from collections.abc import Iterator
from itertools import takewhile

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path, duration, join_words, pluralize
from expspec.plan.expectations import EFFECTIVE, JOB_RUNS, NO_STALL, EarlyStopping, main_cause
from expspec.record.events import Export, Noted, Pause, Stop
from expspec.record.stacks import whereabouts
from expspec.record.writer import is_running
from expspec.verify.audit import log_statistics, loss_findings
from expspec.verify.audit.course import ending_findings
from expspec.verify.context import Result, RunContext, check
from expspec.verify.weights.checksums import check_listed

ENOUGH_EFFECTIVE = Rule(
    "enough-steps-effective",
    reason="When most steps teach nothing, the run is in effect much shorter than its contract says.",
    fix="Use data or a reward on which completions differ more often, or train for fewer steps.",
)
RECORD_WHOLE = Rule(
    "record-whole",
    reason="The record is the run's evidence. A last line torn by a crash is harmless; any other gap hides steps.",
    fix="Restore record.jsonl from where the job wrote it.",
)


@check(order=0)
def stops(context: RunContext) -> Iterator[Finding]:
    """The cause for which the last launch was stopped. Several ranks may have written the same one."""
    yield from {event.message: event.finding.restored() for event in context.record.segments[-1].events(Stop)}.values()


@check(order=10)
def updates_effective(context: RunContext) -> Iterator[Result]:
    steps, expect = context.steps, context.spec.expect
    stop = context.stop
    if not steps or (stop and stop.rule == EFFECTIVE.id):
        return
    effective = sum(step.effective for step in steps)
    cause = main_cause(step.cause for step in steps)
    counts = {"field": "expect.min_updates", "expected": expect.min_updates, "observed": effective}
    of_steps = f"{effective:,} of {pluralize(len(steps), 'step')} {'was' if effective == 1 else 'were'} effective"
    if effective >= expect.min_updates:
        yield EFFECTIVE.ok(f"{of_steps}.", **counts)
    elif context.record.finished and effective:
        yield EFFECTIVE.fail(f"{of_steps}, and the contract asks for {expect.min_updates:,}.", **counts)
    elif context.record.finished:
        yield EFFECTIVE.fail(f"No update happened in {pluralize(len(steps), 'step')}: {cause}.", **counts)
    share, least = effective / len(steps), expect.min_effective_share
    if context.record.finished and effective and least and share < least:
        message = f"{of_steps}, under the {least:.0%} that the contract asks for. In most others, {cause}."
        yield ENOUGH_EFFECTIVE.fail(message, field="expect.min_effective_share", expected=least, observed=share)
    elif 0 < share < 0.5:
        yield ENOUGH_EFFECTIVE.warn(f"Only {of_steps}. In most others, {cause}.", observed=share)
    if effective and not stop:
        yield from _stalls(context)
    if not stop:
        yield from (f for f in ending_findings(steps, True, display_path(context.record.path)) if f.status == "fail")


def _stalls(context: RunContext) -> Iterator[Finding]:
    """The contract's `max_stall` holds even where the run was launched without it."""
    expect = context.spec.expect
    watch = EarlyStopping(expect.model_copy(update={"patience": len(context.steps) + 1}))
    if stalled := next(filter(None, map(watch.see, context.steps)), None):
        yield stalled
        return
    idle = list(takewhile(lambda step: not step.effective, reversed(context.steps)))
    if len(idle) >= expect.patience:
        message = f"No update happened after step {idle[-1].step - 1}: {main_cause(step.cause for step in idle)}."
        yield NO_STALL.warn(message, fix="Train for fewer steps, or set `expect.max_stall` to stop such a run.")


@check(order=20)
def job_completes(context: RunContext) -> Iterator[Finding]:
    record, last = context.record, context.record.segments[-1]
    done = context.steps[-1].step if context.steps else 0
    planned = context.begin.steps if context.begin else context.launched.steps
    where = f"step {done:,} of {planned:,}" if planned else f"step {done:,}"
    place, _ = whereabouts(context.run_dir, record.inputs.code)
    resume = f"Continue it with `expspec run SPEC --run-dir {display_path(context.run_dir)} --resume`."
    if export := record.last(Export):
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
        message = f"The job ended at {where} without saving its model, as when it is killed or runs out of memory."
        yield JOB_RUNS.fail(message, fix=resume, expected=planned, observed=done)


@check(order=25)
def record_whole(context: RunContext) -> Iterator[Finding]:
    record, numbers = context.record, [step.step for step in context.steps]
    if record.damaged:
        message = f"{pluralize(len(record.damaged), 'line')} of the record cannot be read."
        yield RECORD_WHOLE.unverified(message, file=display_path(record.path), line=record.damaged[0])
    elif numbers != list(range(1, len(numbers) + 1)):
        gaps = sorted(set(range(1, min(max(numbers), 2 * len(numbers) + 10))) - set(numbers))
        fault = f"lacks step {join_words(gaps, 'and')}" if gaps else "has steps twice or out of order"
        yield RECORD_WHOLE.unverified(f"The record {fault}.", file=display_path(record.path))
    elif numbers and (seen := record.inputs.hashes.get("model", "")) != (
        context.launched.spec.model.sha256 or seen or None
    ):
        yield RECORD_WHOLE.unverified(
            "The record lacks the hash of the starting model.", file=display_path(record.path)
        )
    yield from check_listed(record.path)


@check(order=60)
def noted_by_the_job(context: RunContext) -> Iterator[Result]:
    yield from {
        (f.rule, f.message): f for f in (event.finding.restored() for event in context.record.events(Noted))
    }.values()
    if context.steps:
        yield from loss_findings(context.steps)
        table, details = log_statistics(context.steps, context.launched.spec.train.max_grad_norm)
        yield table
        yield details
