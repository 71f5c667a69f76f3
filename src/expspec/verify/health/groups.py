"""Rules on a run whose training signal is thin, or has ended."""

from collections import Counter
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.stalls import NO_STALL
from expspec.record.series import SeriesStep
from expspec.verify.health.curves import MIN_STEPS, Curve, Curves
from expspec.verify.health.progress import reward_rose, task_solved

HAVE_SIGNAL = Rule(
    "groups-have-signal",
    reason="A group whose completions all get the same reward has no advantages, so sampling it was wasted.",
    fix="Use prompts that the model solves only sometimes, give partial credit, raise the group size, or turn on "
    "dynamic sampling.",
)

MOST_GROUPS = 0.8
"""With groups of 2 and a reward of 0 or 1, half of the groups tie by chance, and more if the prompts differ."""

_TIED = "the rewards were equal within every group"


def check_tied_groups(curves: Curves) -> Iterator[Finding]:
    tied, words = curves["flat_groups"], "Only"
    if not tied.is_long or all(entry.reward_std is None and entry.effective is None for entry in tied.entries):
        # An older log shows only the batches in which every group was tied.
        spread, words = curves["reward_std"], "At most"
        tied = Curve(spread.entries, [float(value == 0) for value in spread.values])
    if not tied.is_long or not (late := curves.still_above(tied, MOST_GROUPS)):
        return
    # A run without any signal fails anyway. Teachers and step rewards give a signal that tied groups do not show.
    has_other_signal = any(entry.effective and entry.flat_groups == 1 for entry in tied.entries)
    if min(tied.values) == 1 or has_other_signal or task_solved(curves):
        return
    message = (
        f"{words} {1 - late.mean:.0%} of the groups had signal in {curves.during(late)}: in the others, every "
        "completion got the same reward."
    )
    yield HAVE_SIGNAL.warn(message, steps=late.steps, expected=1 - MOST_GROUPS, observed=1 - late.mean)


def learnt_despite_idle_steps(curves: Curves, effective: int, steps: int) -> bool:
    """Whether the reward shows that a run's effective steps were enough. With one group per step, many steps tie."""
    if effective < MIN_STEPS:
        return False
    return task_solved(curves) or (effective > (1 - MOST_GROUPS) * steps and reward_rose(curves))


def check_dead_tail(curves: Curves) -> Iterator[Finding]:
    series = curves.series
    norm_is_logged = any(curves["grad_norm"].values)  # some DeepSpeed versions always log 0
    rate_is_logged = any(curves["learning_rate"].values)
    causes, is_tied = [], False
    for entry in series.steps:
        if entry.has_rewards:  # a rollout's rewards are logged once, however many steps train on it
            is_tied = entry.flat_groups == 1 or entry.reward_std == 0
        causes.append(_idle_cause(entry, is_tied, norm_is_logged, rate_is_logged))
    active = [cause is None for cause in causes]
    tail = Curve(series.steps, active).after_last(active)
    if tail is None or (series.numbered and sum(entry.span for entry in tail.entries) < MIN_STEPS):
        return
    [(cause, _)] = Counter(filter(None, causes[-len(tail) :])).most_common(1)
    if cause == _TIED and task_solved(curves):
        return
    opening = "Almost no" if any(tail.values) else "No"
    message = f"{opening} update had a training signal in {curves.during(tail)}: {cause}."
    fix = "Use a checkpoint from before those steps, and read the completions or batches from around the first of them."
    yield NO_STALL.warn(message, steps=tail.steps, fix=fix)


def _idle_cause(entry: SeriesStep, is_tied: bool, norm_is_logged: bool, rate_is_logged: bool) -> str | None:
    if entry.effective:
        return None
    if is_tied:
        return _TIED
    if entry.effective is not None:
        return entry.cause or "no cause was recorded"
    if rate_is_logged and entry.learning_rate == 0:
        return "the learning rate was 0"
    # The norm is that of the entry's last step only, whose groups may have been tied by chance.
    may_be_tied = entry.span > 1 and bool(entry.flat_groups)
    return "the gradient was zero" if norm_is_logged and entry.grad_norm == 0 and not may_be_tied else None
