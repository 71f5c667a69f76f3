"""Rules on each reward function. The total can look healthy while one function does nothing."""

import math
import re
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.verify.health.curves import Curve, Curves

FIRES = Rule(
    "reward-fires",
    reason="A reward that no completion ever earns teaches nothing, and the other rewards hide that in the total.",
    fix="Run the function on a few real completions. Fix its parsing, ask for the format in the prompt, or start from "
    "a model that sometimes earns it.",
)
GIVES_SCORES = Rule(
    "reward-gives-scores",
    reason="TRL leaves out a score that is None or NaN, so a judge that is down does not stop the run.",
    fix="Check why the function returns None: a failed request, a missing column, or a parser that never matches.",
)
KEEPS_FIRING = Rule(
    "reward-keeps-firing",
    reason="If a reward drops to its lowest value for good, the model has traded it for another one, or it broke.",
    fix="Read the completions from around that step. Raise this reward's weight, or remove the shortcut that pays "
    "more.",
)
FINITE = Rule(
    "reward-finite",
    reason="One infinite score makes the advantages of its whole group NaN.",
    fix="Look for a division by zero or a logarithm of 0 in the function, and clamp its scores.",
)

# The best score of a penalty is 0, and only its name tells it from a reward that is never earned.
_PENALTY = re.compile(r"penal|punish|overlong|repetition|(?<![a-z])cost", re.IGNORECASE)
# Scripts add a function that always returns 0 to log their completions. A run with only teachers has `no_reward`.
_PLACEHOLDER = re.compile(r"(^|_)(log|logger|logging|print|write|save|debug|no_reward)(?!_prob)(_|$)", re.IGNORECASE)
# A reward that is earned at 1 step in 50 or fewer, or only at the very start, is lost in the noise of the others.
_RARE_SHARE = 0.02
# Means of equal float32 scores differ by rounding.
_ROUNDING = 1e-6


def check_each_reward(curves: Curves) -> Iterator[Finding]:
    for name in curves.series.reward_names:
        entries = [entry for entry in curves.series.steps if name in entry.rewards]
        means = Curve(entries, [entry.rewards[name].mean for entry in entries])
        if finding := _infinite(curves, name, means) or _abstains(curves, name, means) or _dead(curves, name, means):
            yield finding


def _infinite(curves: Curves, name: str, means: Curve) -> Finding | None:
    at = [index for index, mean in enumerate(means.values) if math.isinf(mean)]
    if not at:
        return None
    stretch = means[at[0] : at[-1] + 1]
    message = (
        f"`{name}` was not finite in {len(at):,} of {len(means):,} {curves.entry_noun}, in {curves.during(stretch)}."
    )
    return FINITE.warn(message, reward=name, steps=stretch.steps, observed=len(at))


def _abstains(curves: Curves, name: str, means: Curve) -> Finding | None:
    scored = [not math.isnan(mean) for mean in means.values]
    if means.is_long and not any(scored):
        message = f"`{name}` always abstained: it returned None or NaN for every completion in {curves.during(means)}."
        return GIVES_SCORES.warn(message, reward=name, steps=means.steps)
    if tail := curves.after_last(means, scored):
        message = f"`{name}` stopped giving scores: it abstained, with None or NaN, in {curves.during(tail)}."
        return GIVES_SCORES.warn(message, reward=name, steps=tail.steps)
    return None


def _dead(curves: Curves, name: str, means: Curve) -> Finding | None:
    """A finding if the reward stays at its worst score. One that stays at its best has saturated, which is healthy."""
    entries = [entry for entry, mean in zip(means.entries, means.values, strict=True) if not math.isnan(mean)]
    scores = Curve(entries, [entry.rewards[name].mean for entry in entries])
    if not scores.is_long or not (weight := entries[-1].rewards[name].weight):
        return None
    worst = min(scores.values) if weight > 0 else max(scores.values)
    if worst == 0 and (weight < 0 or _PENALTY.search(name) or _PLACEHOLDER.search(name)):
        return None
    tolerance = _ROUNDING * abs(worst)
    stats = (entry.rewards[name] for entry in entries)
    fired = [abs(each.mean - worst) > tolerance or (each.std or 0) > tolerance for each in stats]
    if tail := curves.after_last(scores, fired):
        best = max(scores.windows, key=lambda window: window.mean * weight)
        message = (
            f"`{name}` died: it averaged {best.mean:.3g} in {curves.during(best)}, and stayed at {worst:.3g} in "
            f"{curves.during(tail)}."
        )
        return KEEPS_FIRING.warn(message, reward=name, steps=tail.steps, expected=best.mean, observed=worst)
    only_at_start = not curves.is_sample and not any(fired[len(scores.start) :])
    is_rare = sum(fired) <= _RARE_SHARE * len(fired) or only_at_start
    is_waking_up = not curves.is_sample and any(fired[-len(scores.end) :])
    if worst * weight > 0 or not is_rare or is_waking_up:
        return None
    message = f"`{name}` never fired: it was {worst:.3g} for every completion in {curves.during(scores)}."
    if any(fired):
        message = (
            f"`{name}` almost never fired: it was {worst:.3g} for every completion in all but {sum(fired):,} of "
            f"{len(fired):,} {curves.entry_noun}, in {curves.during(scores)}."
        )
    return FIRES.warn(message, reward=name, steps=scores.steps, observed=worst)
