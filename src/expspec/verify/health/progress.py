"""Whether the reward shows that a run is succeeding. Low entropy and tied groups are then what success looks like."""

from collections import Counter

from expspec.verify.health.curves import Curve, Curves, finite_curve

# A rise of less than a tenth is no reason to excuse another symptom, however steady it is.
_MIN_RISE = 0.1
# One comparison, which chance passes about once in 1,000 runs.
_RISE_IN_STANDARD_ERRORS = 3
# With a reward of 0 or 1, this is a success rate of about 85%, from where most groups are tied because all succeed.
_NEAR_BEST = 0.7


def reward_rose(curves: Curves) -> bool:
    reward = curves["reward"]
    if not reward.is_long:
        return False
    start, end = reward.start, reward.end
    is_large = end.mean - start.mean >= _MIN_RISE * abs(end.mean)
    return is_large and reward.standard_errors(end, start) > _RISE_IN_STANDARD_ERRORS


def task_solved(curves: Curves) -> bool:
    """Whether the reward ends near its best, and so does the reward function whose scores still differ most.

    A log that has no spread gives no sign of the best score, so there the reward must have risen.
    """
    reward, spread = curves["reward"], curves["reward_std"]
    if not reward.is_long or curves.is_sample:  # a task that is solved before training has nothing to teach
        return False
    tops = finite_curve(spread.entries, lambda entry: (entry.reward or 0) + (entry.reward_std or 0))
    if not _ends_near_best(reward, tops) or not (any(spread.values) or reward_rose(curves)):
        return False
    spreads: Counter[str] = Counter()
    for entry in reward.end.entries:
        spreads.update({name: s.std for name, s in entry.rewards.items() if s.weight > 0 and (s.std or 0) > 0})
    if not spreads:
        return True
    [(main, _)] = spreads.most_common(1)
    entries = [entry for entry in reward.entries if main in entry.rewards]
    means = finite_curve(entries, lambda entry: entry.rewards[main].mean)
    tops = finite_curve(entries, lambda entry: entry.rewards[main].mean + (entry.rewards[main].std or 0))
    return not means or _ends_near_best(means, tops)


def _ends_near_best(means: Curve, tops: Curve) -> bool:
    """No log gives the highest possible score. `tops`, each mean plus its spread, shows what good completions got."""
    worst = min(0.0, min(means.values))
    best = max([*means.values, *(window.mean for window in (tops.windows if tops else ()))])
    return means.end.mean - worst >= _NEAR_BEST * (best - worst)
