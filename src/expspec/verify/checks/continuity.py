"""Checks that the learning rate schedule, the data order and the checkpoints continue across resumes."""

import math
import re
from collections.abc import Iterator

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Table
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.plan.batch import Batch
from expspec.plan.expectations import RESUMABLE
from expspec.plan.extension import EXTENSION, LENGTH, changed_fields
from expspec.plan.micro_batch import is_smaller_split
from expspec.plan.plan import plan_from_json
from expspec.plan.steps import learning_rate
from expspec.record.events import Begin, Checkpoint, Step
from expspec.record.reader import Segment
from expspec.verify.context import Result, RunContext, check

SCHEDULE = Rule(
    "schedule-followed",
    reason="Each step's learning rate is compared with the spec's schedule. A resume that restarts the scheduler, or "
    "a backend that replaces it, does not show in the config.",
    fix="Launch the run again, and resume only through expspec.",
)
DATA_ORDER = Rule(
    "data-order-kept",
    reason="A resumed run must read the data in the same order as an uninterrupted one, or it sees some rows twice.",
    fix="Launch the run again, and resume it with the same package versions.",
)
CHECKPOINTS = Rule(
    "checkpoints-on-interval",
    reason="`train.save_every` decides which steps can be resumed from and evaluated later.",
    fix="Check the disk that the job wrote to.",
)


@check(order=40)
def schedule_followed(context: RunContext) -> Iterator[Finding]:
    """Check each step's learning rate against the schedule.

    When the fp16 loss scaler skips a step, the scheduler waits, except under DeepSpeed. Both are accepted.
    """
    if context.begin is None or {"train.learning_rate", "train.schedule"} & set(context.begin.declared or ()):
        return  # they are declared if the user's trainer class builds the optimizer or the scheduler
    spec, skipped = context.launched.spec, 0
    for step in context.steps:
        rates = [learning_rate(spec, step.step - behind, context.begin.steps) for behind in range(skipped + 1)]
        skipped += not step.applied
        if rates[0] is None or step.learning_rate is None:
            return
        tolerance = 1e-9 * spec.train.learning_rate
        if not any(math.isclose(rate or 0, step.learning_rate, rel_tol=1e-5, abs_tol=tolerance) for rate in rates):
            message = f"Step {step.step} had learning rate {step.learning_rate:.6g}; the schedule gives {rates[0]:.6g}."
            yield SCHEDULE.fail(message, field="train.schedule", expected=rates[0], observed=step.learning_rate)
            return
    yield SCHEDULE.ok(f"All {pluralize(len(context.steps), 'step')} had the scheduled rate.", field="train.schedule")


@check(order=40)
def resumes_keep_data_order(context: RunContext) -> Iterator[Result]:
    trained = [segment for segment in context.record.segments if segment.resumed_from is not None]
    yield {"segments": [{"resumed_from": s.resumed_from, "steps": len(s.steps)} for s in trained]}
    digests = {segment.start.plan and str(segment.start.plan.get("digest")) for segment in trained}
    if len(digests) > 1 and not all(_is_shorter_form(segment, context) for segment in trained):
        yield RESUMABLE.fail("The launches in this record belong to different experiments.")
    if len(trained) < 2:
        return
    orders: dict[str, str] = {}
    first_seen: dict[int, tuple[Step, Batch | None]] = {}
    for segment in trained:
        if segment.resumed_from == 0:  # a restart from step 0 may use another batch split
            orders, first_seen = {}, {}
        for epoch, order in begin.orders.items() if (begin := segment.last(Begin)) else ():
            if orders.setdefault(epoch, order) != order:
                yield DATA_ORDER.fail(f"The resume at step {segment.resumed_from} reordered epoch {int(epoch) + 1}.")
                return
        batch = _batch_of(segment, context)
        for step in segment.steps:
            if not _same_rows(*first_seen.setdefault(step.step, (step, batch)), step, batch, begin):
                yield DATA_ORDER.fail(f"After the resume, step {step.step} used different rows than before.")
                return
    yield DATA_ORDER.ok(f"The data kept its order over {len(trained)} launches.")


def _batch_of(segment: Segment, context: RunContext) -> Batch | None:
    try:
        return plan_from_json(segment.start.plan, context.record.path).batch
    except ExpspecError:
        return None


def _same_rows(first: Step, before: Batch | None, again: Step, now: Batch | None, begin: Begin | None) -> bool:
    """Whether a step that was trained twice had the same rows. `data` sums a hash of each micro-batch's input."""
    if before is None or now is None or not is_smaller_split(before, now):
        return first.data == again.data
    if now.rollout:  # every micro-batch is given the rank's whole share of the rollout
        sums = [int(data, 16) for data in (first.data or "", again.data or "") if re.fullmatch("[0-9a-f]+", data)]
        return len(sums) == 2 and (sums[0] * now.accumulation - sums[1] * before.accumulation) % 2**64 == 0
    # accelerate repeats rows to fill an epoch's last micro-batch on every rank, and smaller ones need fewer.
    is_filled = now.replicas > 1 and bool(begin and begin.steps_per_epoch and again.step % begin.steps_per_epoch == 0)
    return is_filled or first.tokens == again.tokens


def _is_shorter_form(segment: Segment, context: RunContext) -> bool:
    """Whether a launch is of the run's experiment, or differs only by a length that the record says was extended."""
    extended = {own.start.extends.digest for own in context.record.segments if own.start.extends}
    try:
        contract, launched = plan_from_json(segment.start.plan, context.record.path).contract, context.launched.contract
    except ExpspecError:
        return False
    return contract.digest in {launched.digest, *extended} and changed_fields(contract, launched).keys() <= LENGTH


@check(order=42)
def extensions_disclosed(context: RunContext) -> Iterator[Result]:
    """Say that the run's length was chosen after it had started. `schedule_followed` checks the earlier steps too."""
    starts = [(segment.start, shorter) for segment in context.record.segments if (shorter := segment.start.extends)]
    if not starts:
        return
    lengths = [*(shorter.steps for _, shorter in starts[1:]), context.begin.steps if context.begin else None]
    extensions = [
        {"from_steps": shorter.steps, "to_steps": steps, "resumed_from": start.resume_from, "digest": shorter.digest}
        for (start, shorter), steps in zip(starts, lengths, strict=True)
    ]
    yield {"extensions": extensions}
    columns = ("from steps", "to steps", "checkpoint", "digest before")
    yield Table("Extended after it had started", columns, [tuple(extension.values()) for extension in extensions])
    earlier = join_words((f"{shorter.steps:,}" for _, shorter in starts), "and then")
    yield EXTENSION.ok(f"The run was planned with {earlier} steps, and extended afterwards.", field="train.steps")


@check(order=45)
def checkpoints_on_interval(context: RunContext) -> Iterator[Finding]:
    saved = {event.step for event in context.record.events(Checkpoint)}
    kept = {step.step for step in context.steps[: None if context.record.finished else -1]}
    due: set[int] = set()
    for segment in context.record.segments:
        every = begin.interval("train.save_every") if (begin := segment.last(Begin)) else None
        due -= {step.step for step in segment.steps}
        due |= {step.step for step in segment.steps if every and step.step % every == 0 and step.step in kept}
    if missing := sorted(due - saved):
        yield CHECKPOINTS.fail(
            f"No checkpoint was saved at step {join_words(missing, 'and')}.", field="train.save_every"
        )
    elif due:
        yield CHECKPOINTS.ok(f"All {pluralize(len(due), 'checkpoint')} were saved.", field="train.save_every")
