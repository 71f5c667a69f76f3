"""Rules for the `eval` settings that need no rows: what the scorer can use, pass@k, and selection by score."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.features.evaluation.settings import OUTSIDE, SCORABLE, Scoring, has_environment
from expspec.plan.context import ValidationContext
from expspec.plan.methods import method_of
from expspec.plan.rules.arithmetic import SAVES_ON_ROLLOUT
from expspec.spec.evaluation import MAIN_SET, Eval

SELECTABLE = Rule(
    "scores-can-select",
    reason="Early stopping and `eval.export: best` compare held-out scores while the job trains, so the job must "
    "evaluate, and often enough.",
    fix="Set `eval.every` to a fraction of the run's length.",
)


def settings_problems(context: ValidationContext, scoring: Scoring) -> Iterator[Finding]:
    spec, settings, kind = context.spec, scoring.settings, scoring.kind
    fields = spec.data.held_out_fields()
    if fields and MAIN_SET not in fields:
        message = "`extra_eval` adds to `data.eval`, which is not set."
        yield SCORABLE.fail(message, fix="Move the main held-out set to `data.eval`.", field="data.extra_eval")
    elif kind == OUTSIDE and spec.data.extra_eval:
        message = "Scores from another program cover only `data.eval`."
        yield SCORABLE.fail(message, fix="Remove `extra_eval`, or choose another scorer.", field="data.extra_eval")
    if kind != OUTSIDE and not fields:
        yield SCORABLE.fail(f"`{scoring.name}` has no rows to score.", fix="Add `data.eval`.", field="eval.scorer")
    method = method_of(spec)
    absent = {
        "loss": None if method.default_scorer == "loss" else "SFT",
        "reward": None if method.rewards else "`grpo.rewards`",
        "environment": None if has_environment(context.contract) else "`grpo.environment`",
    }
    if needed := absent.get(kind):
        yield SCORABLE.fail(f"The scorer `{kind}` needs {needed}.", fix="Choose another.", field="eval.scorer")
    elif scoring.generates and method.environment and method.environment.protocol == "steps":
        message = f"`{scoring.name}` scores one answer, but the model runs multi-turn episodes in `grpo.environment`."
        yield SCORABLE.fail(message, fix="Remove `scorer`; the environment scores them.", field="eval.scorer")
    elif settings.rewards and not method.rewards:
        yield SCORABLE.fail("`rewards` needs `grpo.rewards`.", fix="Remove it.", field="eval.rewards")
    unused = [] if scoring.samples else ["max_completion_tokens", "temperature", "batch_size", "samples"]
    unused += [] if scoring.samples or kind == OUTSIDE else ["pass_at"]
    unused += [] if scoring.generates else ["rewards"]
    unused += ["every", "category"] if kind == OUTSIDE else []
    unused += [] if fields else ["id", "group", "allow_overlap"]
    for name in unused:
        if getattr(settings, name) != Eval.model_fields[name].default:
            yield SCORABLE.fail(
                f"`{name}` has no effect with the scorer `{kind}`.", fix="Remove it.", field=f"eval.{name}"
            )
    if settings.scorer and settings.scorer.builtin and settings.scorer.args:
        yield SCORABLE.fail(f"`{kind}` takes no `args`.", fix="Remove them.", field="eval.scorer.args")
    yield from _sampling_problems(scoring)


def _sampling_problems(scoring: Scoring) -> Iterator[Finding]:
    settings, count = scoring.settings, scoring.answers_per_row
    if settings.pass_score != Eval.model_fields["pass_score"].default and not settings.pass_at:
        yield SCORABLE.fail("`pass_score` has no effect without `pass_at`.", fix="Remove it.", field="eval.pass_score")
    if not scoring.samples:
        return
    if (largest := max(settings.pass_at, default=1)) > count:
        message = f"pass@{largest} cannot be estimated from {pluralize(count, 'answer')} to each row."
        yield SCORABLE.fail(message, fix=f"Set `samples` to {largest} or more.", field="eval.samples")
    elif count > 1 and not settings.temperature:
        message = f"Greedy decoding would give the same answer {count:,} times."
        field = "eval.samples" if settings.samples else "eval.pass_at"
        yield SCORABLE.fail(message, fix="Set `eval.temperature` above 0.", field=field)


def selection_problems(context: ValidationContext, scoring: Scoring) -> Iterator[Finding]:
    spec, settings = context.spec, scoring.settings
    name, field = "`export: best`", "eval.export"
    if settings.early_stopping:
        name, field = "Early stopping", "eval.early_stopping"
    if scoring.kind == OUTSIDE:
        fix = "Add `data.eval`, with a scorer other than `outside`."
        yield SELECTABLE.fail(f"{name} needs held-out rows that the job scores.", fix=fix, field=field)
    elif spec.target.sequence_parallel > 1:
        message = f"{name} needs scores, and with sequence parallelism (Ulysses) the job does not evaluate."
        yield SELECTABLE.fail(message, fix="Remove it, and score checkpoints with `expspec eval`.", field=field)
    elif settings.every is None:
        fix = "Set `eval.every` to a number of steps, or to `epoch`."
        yield SELECTABLE.fail(f"{name} needs evaluations before the last step.", fix=fix, field=field)
    else:
        yield from _interval_problems(context, settings)


def _interval_problems(context: ValidationContext, settings: Eval) -> Iterator[Finding]:
    batch, steps, every = context.batch, context.steps, context.steps_in(settings.every)
    if not (batch and steps and every):
        return
    before_end, stopping = (steps - 1) // every, settings.early_stopping
    counted = f"The run evaluates {pluralize(before_end, 'time')} between step 0 and its last step, {steps:,}"
    if stopping and before_end <= stopping.patience:
        message = f"{counted}, so with a patience of {stopping.patience:,} it cannot stop early."
        yield SELECTABLE.warn(message, fix="Evaluate more often, or lower the patience.", field="eval.early_stopping")
    elif not before_end:
        yield SELECTABLE.warn(f"{counted}, so the last step is always the best.", field="eval.every")
    if settings.export == "best" and every % (updates := context.method.steps_per_rollout(batch)):
        message = f"One rollout gives {updates} updates, so a resume from the best checkpoint may not repeat the run."
        yield SAVES_ON_ROLLOUT.warn(message, fix=f"Use a multiple of {updates}.", field="eval.every")
