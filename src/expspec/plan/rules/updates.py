"""Checks for runs that would finish without an error but learn nothing."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.plan.context import ValidationContext, check
from expspec.plan.steps import steps_per_epoch, warmup_steps

ENOUGH_ROWS = Rule(
    "enough-rows",
    reason="With fewer prompts than one rollout, or no rows at all, TRL takes no step and exits with 0.",
    fix="Add data, or make the rollout smaller.",
)
RATE_ABOVE_ZERO = Rule(
    "learning-rate-above-zero",
    reason="With a learning rate of 0 the gradients look healthy, but no weight changes.",
    fix="Set `train.learning_rate` above 0.",
)
WARMUP_ENDS = Rule(
    "warmup-ends",
    reason="The first warm-up step has a learning rate of 0, and a warm-up as long as the run never reaches the peak "
    "rate.",
    fix="Shorten the warm-up, or train for more steps.",
)
ADAPTER_ACTS = Rule(
    "adapter-can-learn",
    reason="An adapter that is scaled by 0, or whose input is always dropped, gets no gradient.",
    fix="Set `lora.alpha` above 0 and `lora.dropout` below 1.",
)
MIN_UPDATES_REACHABLE = Rule(
    "min-updates-reachable",
    reason="A run that requires more effective updates than it has steps will always fail.",
    fix="Lower the thresholds in `expect`, or train for more steps.",
)


@check
def enough_rows(context: ValidationContext) -> Iterator[Finding]:
    method, rows = context.method, context.rows
    if rows is None:
        yield ENOUGH_ROWS.deferred("The rows are not counted yet; the job counts them.", field="data.train")
    elif rows == 0:
        yield ENOUGH_ROWS.fail("The training data has no rows.", fix="Add rows, and pin it again.", field="data.train")
    elif (prompts := method.prompts_per_rollout) and rows < prompts:
        field = f"{method.name}.prompts_per_rollout"
        message = f"One rollout takes {prompts} prompts and the data has {rows}, so TRL would take no step."
        fix = f"Set `{field}` to {rows} or less, or add data."
        yield ENOUGH_ROWS.fail(message, fix=fix, field=field, expected=prompts, observed=rows)
    elif context.batch and steps_per_epoch(context.spec, context.batch, rows) == 0:
        message = f"`dataloader_drop_last` would drop all of the {pluralize(rows, 'row')}."
        yield ENOUGH_ROWS.fail(message, fix="Turn it off, or add data.", field="trl.dataloader_drop_last")
    else:
        yield ENOUGH_ROWS.ok(f"The data has {pluralize(rows, 'row')}.", field="data.train", observed=rows)


@check
def learning_rate_above_zero(context: ValidationContext) -> Iterator[Finding]:
    if context.spec.train.learning_rate == 0:
        yield RATE_ABOVE_ZERO.fail("The learning rate is 0, so no weight can change.", field="train.learning_rate")


@check
def warmup_ends(context: ValidationContext) -> Iterator[Finding]:
    train, steps = context.spec.train, context.steps
    field = "train.warmup_steps" if train.warmup_steps else "train.warmup_ratio"
    if train.warmup_steps and train.warmup_ratio:
        yield WARMUP_ENDS.fail("Both `warmup_steps` and `warmup_ratio` are set.", fix="Keep one.", field=field)
    elif steps == 1 and warmup_steps(context.spec, steps):
        yield WARMUP_ENDS.fail("The only step is the first of the warm-up, whose learning rate is 0.", field=field)
    elif steps and (warmup := warmup_steps(context.spec, steps)) >= steps:
        peak = train.learning_rate * (steps - 1) / warmup
        message = f"All {steps} steps are warm-up; the rate reaches {peak:.3g}, not {train.learning_rate:g}."
        yield WARMUP_ENDS.warn(message, field=field)


@check
def method_has_signal(context: ValidationContext) -> Iterator[Finding]:
    yield from context.method.check_training_signal()


@check
def adapter_can_learn(context: ValidationContext) -> Iterator[Finding]:
    if (lora := context.spec.lora) and lora.alpha == 0:
        yield ADAPTER_ACTS.fail("With `alpha: 0` the adapter has no effect.", field="lora.alpha")
    if lora and lora.dropout == 1:
        yield ADAPTER_ACTS.fail("With `dropout: 1` the adapter never sees its input.", field="lora.dropout")


@check
def min_updates_reachable(context: ValidationContext) -> Iterator[Finding]:
    expect, steps = context.spec.expect, context.steps
    if not steps:
        return
    possible = steps - bool(warmup_steps(context.spec, steps))
    why = f"the run takes {pluralize(steps, 'step')}" + (
        ", the first with a learning rate of 0" if possible < steps else ""
    )
    if possible and expect.min_updates > possible:
        message = f"`min_updates` is {expect.min_updates}, and {why}."
        yield MIN_UPDATES_REACHABLE.fail(
            message, field="expect.min_updates", expected=expect.min_updates, observed=possible
        )
    if possible and (expect.min_effective_share or 0) > possible / steps:
        message = f"`min_effective_share` is {expect.min_effective_share:g}, and {why}."
        yield MIN_UPDATES_REACHABLE.fail(message, field="expect.min_effective_share")
    for name in ("patience", "max_stall"):
        if 0 < possible < steps and getattr(expect, name) == 1:
            message = f"`{name}` is 1, so the run would stop at its first step, which has a learning rate of 0."
            yield MIN_UPDATES_REACHABLE.fail(message, fix="Use 2 or more.", field=f"expect.{name}")
