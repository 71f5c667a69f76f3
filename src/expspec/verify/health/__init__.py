"""The health rules: whether training went wrong while it updated.

They read only a `Series`, so the job, `ExpspecCallback`, `verify`, `audit` and `probe` all apply the same ones. Each
module has one topic's rules, and the thresholds with their reasons.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from expspec.core.findings import Finding
from expspec.record.series import Series
from expspec.verify.health import collapse, completions, groups, loss, optimizer, rewards, sampler
from expspec.verify.health.curves import Curves

HEALTH_CHECKS: tuple[Callable[[Curves], Iterator[Finding]], ...] = (
    rewards.check_each_reward,
    collapse.check_reward_holds,
    completions.check_truncation,
    completions.check_one_answer,
    completions.check_copies,
    collapse.check_entropy_holds,
    collapse.check_entropy_bounded,
    collapse.check_kl,
    groups.check_tied_groups,
    groups.check_dead_tail,
    sampler.check_logprob_gap,
    sampler.check_importance_weights,
    loss.check_loss_stable,
    loss.check_loss_at_chance,
    loss.check_zero_loss,
    loss.check_held_out_loss,
    loss.check_margins,
    optimizer.check_gradients_finite,
    optimizer.check_rate_restarts,
)
"""In the order of their findings: causes come before their symptoms."""
_OF_LEVELS = (
    rewards.check_each_reward,
    completions.check_truncation,
    completions.check_one_answer,
    completions.check_copies,
    groups.check_tied_groups,
)


def check_health(series: Series) -> list[Finding]:
    curves = Curves(series)
    return [finding for check in HEALTH_CHECKS for finding in check(curves)]


def check_sample(series: Series) -> list[Finding]:
    """Apply the rules that need no training to a series whose entries are groups from the same weights."""
    curves = Curves(series, is_sample=True)
    return [replace(finding, steps=None) for check in _OF_LEVELS for finding in check(curves)]
