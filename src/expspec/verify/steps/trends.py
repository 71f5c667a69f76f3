"""How a run's loss, rewards and other metrics moved from its first steps to its last."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from expspec.core.findings import Table
from expspec.record.series import Series, SeriesStep

TRENDS_TITLE = "First to last"
MAX_WINDOW = 50
_OF_ROLLOUTS = {
    "length": "completion length",
    "truncated": "truncated completions",
    "entropy": "entropy",
    "kl": "KL",
    "sequence_kl": "KL per completion",
}

Point = tuple[int, float]


@dataclass(frozen=True)
class Trend:
    """A metric's mean over its first and its last logged values, and the range of steps that each mean covers."""

    first: float
    last: float
    first_steps: tuple[int, int]
    last_steps: tuple[int, int]


def training_trends(series: Series) -> tuple[Table, dict[str, Any]]:
    """A table, and the same values for the JSON key `trends`. A metric that was not logged is left out of both."""
    rows: list[tuple[str, ...]] = []
    content: dict[str, Any] = {}
    for key, reward, label, trend in _trends(series):
        if trend is None:
            continue
        if reward is None:
            content[key] = asdict(trend)
        else:
            content.setdefault(key, {})[reward] = asdict(trend)
        first, last = (_value_text(value, key) for value in (trend.first, trend.last))
        rows.append((label, first, last, f"{_range_text(trend.first_steps)} → {_range_text(trend.last_steps)}"))
    return Table(
        TRENDS_TITLE, ("mean of", "first", "last", "steps" if series.numbered else "logged steps"), rows
    ), content


def _trends(series: Series) -> Iterator[tuple[str, str | None, str, Trend | None]]:
    """Each metric's JSON key, its reward function if it has one, its label and its trend."""
    steps = series.steps
    yield "loss", None, "loss", _trend_of(steps, "loss")
    yield "held_out_loss", None, "held-out loss", _trend(series.held_out[:1], series.held_out[-1:])
    yield "margin", None, "reward margin", _trend_of(steps, "margin")
    yield "reward", None, "total reward", _trend_of(steps, "reward", may_abstain=True)
    for name in series.reward_names:
        points = [(step.step, step.rewards[name].mean) for step in steps if name in step.rewards]
        width = _window(len(points))
        yield "rewards", name, f"reward: {name}", _trend(points[:width], points[-width:], may_abstain=True)
    for key, label in _OF_ROLLOUTS.items() if series.has_rewards else ():
        yield key, None, label, _trend_of(steps, key)


def _trend_of(steps: Sequence[SeriesStep], metric: str, *, may_abstain: bool = False) -> Trend | None:
    def logged(ordered: Iterable[SeriesStep]) -> Iterator[Point]:
        return ((step.step, value) for step in ordered if (value := getattr(step, metric)) is not None)

    width = _window(sum(1 for _ in islice(logged(steps), 10 * MAX_WINDOW)))
    if not width:
        return None
    first, last = list(islice(logged(steps), width)), list(islice(logged(reversed(steps)), width))
    return _trend(first, last[::-1], may_abstain=may_abstain)


def _trend(first: Sequence[Point], last: Sequence[Point], *, may_abstain: bool = False) -> Trend | None:
    """A NaN makes its mean NaN, unless it stands for a reward that abstained at some of the steps."""

    def mean(points: Sequence[Point]) -> float:
        values = [value for _, value in points if not (may_abstain and math.isnan(value))]
        return sum(values) / len(values) if values else math.nan

    if not first:
        return None
    return Trend(mean(first), mean(last), (first[0][0], first[-1][0]), (last[0][0], last[-1][0]))


def _window(values: int) -> int:
    return min(math.ceil(values / 10), MAX_WINDOW)


def _value_text(value: float, key: str) -> str:
    if math.isnan(value) and key in ("reward", "rewards"):
        return "no score"
    return format(value, ".1%" if key == "truncated" and 0 <= value <= 1 else ".4g")


def _range_text(steps: tuple[int, int]) -> str:
    return f"{steps[0]:,}" if steps[0] == steps[1] else f"{steps[0]:,}-{steps[1]:,}"
