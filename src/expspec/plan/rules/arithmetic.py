"""Checks that batch sizes, rollouts and step counts divide evenly."""

import math
from collections.abc import Callable, Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.plan.batch import batch_size, replicas
from expspec.plan.context import ValidationContext, check

BATCH_SPLITS = Rule(
    "batch-splits-evenly",
    reason="The global batch size must equal micro-batch size × gradient accumulation steps × data-parallel size.",
    fix="Choose a global batch size that is a multiple of the data-parallel size times the micro-batch size.",
)
ROLLOUT_SPLITS = Rule(
    "rollout-splits-evenly",
    reason="A rollout (`group_size` × `prompts_per_rollout` sequences) must split into a whole number of global "
    "batches.",
    fix="Choose a batch size that divides the rollout.",
)
STEP_COUNT = Rule(
    "step-count-known",
    reason="The learning rate schedule, the checkpoints and the verdict all depend on the exact number of steps.",
    fix="Give `train.steps` or `train.epochs` a value above 0.",
)
SAVES_ON_ROLLOUT = Rule(
    "saves-between-rollouts",
    reason="A checkpoint does not contain the current rollout, so resuming in the middle of one generates it again.",
    fix="Make `train.save_every` a multiple of the number of steps per rollout.",
)


@check
def batch_splits_evenly(context: ValidationContext) -> Iterator[Finding]:
    spec = context.spec
    size, dp_size, micro = batch_size(spec), replicas(spec), spec.target.micro_batch_size or 1
    unit, group_size = dp_size * micro, context.method.sequences_per_prompt
    noun = "CPU rank" if spec.target.device == "cpu" else "GPU"
    if size % unit == 0:
        yield BATCH_SPLITS.ok(
            f"{size} sequences per update divide over {pluralize(dp_size, noun)}.", field="train.batch_size"
        )
        return
    multiple = math.lcm(unit, group_size)
    sizes = join_words(_multiples(size, multiple))
    fixes = [f"Use {sizes}"]
    if context.method.samples_rollouts:
        prompts = join_words(n // group_size for n in _multiples(size, multiple))
        fixes = [f"Use {sizes} (`prompts_per_rollout` {prompts}, or a multiple)"]
    if size % dp_size == 0:
        over = f"{pluralize(dp_size, noun)} in micro-batches of {micro}"
        fixes.append(f"set `target.micro_batch_size` to {join_words(_divisors(size // dp_size, micro))}")
    else:
        over = pluralize(dp_size, noun)
        if size % micro == 0:
            shared = spec.target.sequence_parallel
            fixes.append(f"train on {join_words(n * shared for n in _divisors(size // micro, dp_size))} {noun}s")
    message = f"{size} sequences per update do not divide over {over}."
    yield BATCH_SPLITS.fail(message, fix=", or ".join(fixes) + ".", field="train.batch_size", observed=size)


@check
def rollout_splits_evenly(context: ValidationContext) -> Iterator[Finding]:
    method, size = context.method, batch_size(context.spec)
    if (rollout := method.rollout_size) is None:
        return
    group_size, field = method.sequences_per_prompt, f"{method.name}.prompts_per_rollout"
    what = f"A rollout of {method.prompts_per_rollout} prompts × {group_size} = {rollout} sequences"
    if rollout % size == 0:
        yield ROLLOUT_SPLITS.ok(f"{what} gives {pluralize(rollout // size, 'update')}.", field=field)
        return
    unit = replicas(context.spec) * (context.spec.target.micro_batch_size or 1)
    sizes = _divisors(rollout, size, lambda n: n % unit == 0)
    prompts = _multiples(rollout // group_size, math.lcm(size, group_size) // group_size)
    fix = f"Set `{field}` to {join_words(prompts)}" + (f", or `batch_size` to {join_words(sizes)}." if sizes else ".")
    message = f"{what} is not a whole number of updates of {size}."
    yield ROLLOUT_SPLITS.fail(message, fix=fix, field="train.batch_size", observed=size)


@check
def step_count(context: ValidationContext) -> Iterator[Finding]:
    train, method, steps = context.spec.train, context.method, context.steps
    field = "train.epochs" if train.steps is None else "train.steps"
    if not (train.steps or train.epochs):
        yield STEP_COUNT.fail(f"`{field}` is 0, so nothing would be trained.", field=field)
    elif train.steps is not None:
        yield STEP_COUNT.ok(f"The run takes {pluralize(train.steps, 'step')}.", field=field, expected=steps)
    elif method.packs_rows:
        yield STEP_COUNT.deferred("The steps depend on how the rows pack; the job counts them.", field=field)
    elif context.rows is None:
        yield STEP_COUNT.deferred("The steps depend on the number of rows; the job counts them.", field=field)
    elif steps and method.may_drop_rows:
        message = f"The run takes {pluralize(steps, 'step')} unless `max_tokens` drops rows; the job counts them."
        yield STEP_COUNT.deferred(message, field=field, expected=steps)
    elif steps:
        yield STEP_COUNT.ok(
            f"{pluralize(context.rows, 'row')} give {pluralize(steps, 'step')}.", field=field, expected=steps
        )


@check
def saves_between_rollouts(context: ValidationContext) -> Iterator[Finding]:
    every = context.spec.train.save_every
    if (
        isinstance(every, int)
        and context.batch
        and every % (updates := context.method.steps_per_rollout(context.batch))
    ):
        message = f"One rollout gives {updates} updates, so a resume from some checkpoints would not reproduce the run."
        yield SAVES_ON_ROLLOUT.warn(
            message, fix=f"Use {join_words(_multiples(every, updates))}.", field="train.save_every"
        )


def _multiples(near: int, unit: int) -> list[int]:
    """The nearest multiples of `unit` below and above `near`."""
    below = near // unit * unit
    return [n for n in (below, below + unit) if n > 0]


def _divisors(number: int, near: int, allowed: Callable[[int], bool] = lambda n: True) -> list[int]:
    """The divisors of `number` on either side of `near`."""
    small = [n for n in range(1, min(math.isqrt(number), 100_000) + 1) if number % n == 0]
    found = sorted(filter(allowed, {*small, *(number // n for n in small)}))
    return [n for n in found if n < near][-1:] + [n for n in found if n > near][:1]
