"""Judging whether a probe found a signal, and whether the run will see one in time."""

import math
from collections.abc import Iterator
from typing import Any

from expspec.core.findings import Finding
from expspec.core.text import pluralize
from expspec.features.evaluation.intervals import wilson
from expspec.plan.expectations import main_cause
from expspec.plan.methods import method_of
from expspec.probe.intervals import missable_share, predicted_counts, prediction_interval
from expspec.probe.rules import FINDS_SIGNAL
from expspec.probe.sample import Sample
from expspec.verify.context import RunContext
from expspec.verify.health.groups import HAVE_SIGNAL, MOST_GROUPS
from expspec.verify.steps.signal import CUT_OFF

_LIKELY_STOP = 0.1
_UNMASK = "Raise `grpo.max_completion_tokens`, or turn `grpo.mask_truncated` off."


def signal_figures(context: RunContext, sample: Sample) -> dict[str, Any]:
    """`interval` predicts the run's first rollouts: as many as the probe made, or those before early stopping."""
    groups, with_signal = len(sample.groups), sample.with_signal
    first = min(len(sample.rollouts), _rollouts_until_judged(context))
    coming = first * len(sample.rollouts[0].groups)
    return {
        "rollouts": len(sample.rollouts),
        "groups": groups,
        "groups_with_signal": with_signal,
        "groups_with_spread": sum(group.rewards_differ for group in sample.groups),
        "share": with_signal / groups,
        "interval": prediction_interval(with_signal, groups, coming),
        "first_rollouts": first,
        "confidence_interval": wilson(with_signal / groups, groups),
        "could_miss": None if with_signal else missable_share(groups),
    }


def check_signal(context: RunContext, sample: Sample, *, is_complete: bool) -> Iterator[Finding]:
    groups, with_signal = len(sample.groups), sample.with_signal
    if not with_signal:
        cause, fix = _cause(context, sample)
        message = (
            f"None of {pluralize(groups, 'group')} had signal: {cause}.\n"
            f"A sample of this size could have missed a signal in up to {missable_share(groups):.1%} of the groups "
            "(95% confidence). `--groups` takes a larger one."
        )
        if context.launched.options.get("has_teachers"):
            fix = "The teachers may give one, but they need the model's own weights. Probe without `--server`."
        is_certain = is_complete and not context.launched.options.get("has_teachers")
        yield FINDS_SIGNAL.finding("fail" if is_certain else "unverified", message, fix=fix, expected=1, observed=0)
        return
    yield FINDS_SIGNAL.ok(f"{with_signal:,} of {pluralize(groups, 'group')} had signal.", observed=with_signal)
    yield from _check_in_time(context, sample)
    differ = sum(group.rewards_differ for group in sample.groups)
    if with_signal <= (1 - MOST_GROUPS) * groups < differ:
        message = (
            f"Only {with_signal / groups:.0%} of the groups had signal in the sample. The rewards differed in "
            f"{differ / groups:.0%}, but most of those completions are masked out of the loss."
        )
        fix = _UNMASK if _masks_truncated(context) else "Check which episodes the environment marks as score-only."
        yield HAVE_SIGNAL.warn(message, fix=fix, expected=1 - MOST_GROUPS, observed=with_signal / groups)


def _check_in_time(context: RunContext, sample: Sample) -> Iterator[Finding]:
    rollouts = _rollouts_until_judged(context)
    coming = rollouts * len(sample.rollouts[0].groups)
    if (chance := predicted_counts(sample.with_signal, len(sample.groups), coming)[0]) >= _LIKELY_STOP:
        message = (
            f"The signal is so rare that the run has a {chance:.0%} chance of failing: it needs a signal in its first "
            f"{pluralize(rollouts, 'rollout')}, of {pluralize(coming, 'group')} in all."
        )
        fix = "Raise `grpo.prompts_per_rollout` or `grpo.group_size`, or `expect.patience` and the number of steps."
        yield FINDS_SIGNAL.warn(message, fix=fix, expected=_LIKELY_STOP, observed=chance)


def _rollouts_until_judged(context: RunContext) -> int:
    """The rollouts after which a run without signal is stopped, or ends."""
    plan = context.launched
    steps = min(plan.spec.expect.patience, context.begin.steps if context.begin else plan.spec.expect.patience)
    return math.ceil(steps / method_of(plan.spec).steps_per_rollout(plan.batch))


def _cause(context: RunContext, sample: Sample) -> tuple[str, str]:
    """Why no group had signal, and the fix. The recorder names a cause for each rollout, which may be one group."""
    causes = [rollout.cause for rollout in sample.rollouts]
    cause, groups = main_cause(causes), sample.groups
    if cause == CUT_OFF.text:
        return cause, CUT_OFF.fix or FINDS_SIGNAL.fix
    if "score-only" in cause:
        return cause, "Let the environment mark only some episodes as score-only, or none."
    if all(len(set(group.answers)) == 1 for group in groups) and not any(g.rewards_differ for g in groups):
        fix = "Raise `grpo.temperature`, and loosen `top_k` and `top_p`. Check that a server does not decode greedily."
        return "the completions of each group were identical copies", fix
    if _masks_truncated(context) and all(all(group.truncated) for group in groups):
        return "every completion was truncated, and so masked out of the loss", _UNMASK
    if cause.startswith("every completion got the same reward") and len(set(causes)) > 1:
        cause = "the rewards were equal within every group, and differed only between prompts"
    return cause, FINDS_SIGNAL.fix


def _masks_truncated(context: RunContext) -> bool:
    grpo = context.launched.spec.grpo
    return bool(grpo and grpo.mask_truncated)
