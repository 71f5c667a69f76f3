"""Computing the coordinates of the HTML report's charts, which the templates draw."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median
from typing import Any, TypeVar

from expspec.features.evaluation.intervals import Estimate
from expspec.record.series import SeriesStep
from expspec.verify.steps.statistics import finite

LEFT, RIGHT, TOP, BOTTOM = 50, 346, 8, 128
MAX_POINTS = 300
MAX_DOTS = 40
# A metric that is never negative gets a log scale if its peak is so many times its median, as after a KL spike.
_LOG_SCALE_FROM = 100
_MAX_DECADES = 20

T = TypeVar("T")
Scale = Callable[[float], float]
Ticks = list[tuple[float, str]]
Point = tuple[int, float]


@dataclass(frozen=True)
class Mark:
    """A warning on a chart, from x to `end`. `tone` is its CSS class."""

    x: float
    end: float
    tone: str
    label: str
    caption: str


@dataclass
class Chart:
    """The shapes of one SVG chart.

    `dead` has the x, width, fraction of dead steps and caption of each shaded span. `whiskers` has the x, y, interval
    ends and caption of each score. `gaps` has the x of values that are not finite. `held_out` is a second line.
    """

    title: str
    x: Scale
    x_ticks: Ticks
    y_ticks: Ticks
    line: str = ""
    spread: str = ""
    held_out: str = ""
    held_out_dots: list[tuple[float, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    gap_label: str = "not finite"
    marks: list[Mark] = field(default_factory=list)
    dead: list[tuple[float, float, float, str]] = field(default_factory=list)
    resumes: list[float] = field(default_factory=list)
    whiskers: list[tuple[float, float, float, float, str]] = field(default_factory=list)
    left: int = LEFT
    right: int = RIGHT
    top: int = TOP
    bottom: int = BOTTOM
    height: int = BOTTOM - TOP


def curve(
    title: str,
    points: Sequence[Point],
    steps: tuple[int, int],
    *,
    held_out: Sequence[Point] = (),
    is_share: bool = False,
    may_spike: bool = False,
) -> Chart:
    """Chart one metric over a range of steps.

    A long run is drawn as bucket means with their range, so that spikes stay visible.
    """
    values = finite(value for _, value in (*points, *held_out))
    x, x_ticks = _step_axis(steps[0] - 0.5, max(steps) + 0.5)
    is_logarithmic = may_spike and _has_spike(values)
    if is_logarithmic:
        y, y_ticks = _log_axis(values)
    elif is_share and all(0 <= value <= 1 for value in values):
        y = _scale(0, 1, BOTTOM, TOP)
        y_ticks = [(y(share), f"{share:.0%}") for share in (0, 0.5, 1)]
    else:
        y, y_ticks = axis(values or [0], BOTTOM, TOP)
    chart = Chart(title, x, x_ticks, y_ticks if values else [], notes=["log scale"] if is_logarithmic else [])
    chart.line, chart.spread, chart.gaps = _paths(points, x, y)
    chart.held_out, _, held_out_gaps = _paths(held_out, x, y)
    chart.gaps += held_out_gaps
    if len(held_out) <= MAX_DOTS:
        chart.held_out_dots = [(x(step), y(value)) for step, value in held_out if math.isfinite(value)]
    return chart


def dead_spans(steps: Sequence[SeriesStep], x: Scale) -> list[tuple[float, float, float, str]]:
    """The spans to shade for the steps that a record shows to have made no effective update."""
    spans = []
    for share, buckets in groupby(_buckets(steps), key=_dead_share):
        own = [step for bucket in buckets for step in bucket]
        if share:
            start, end = x(own[0].step - 0.5), x(own[-1].step + 0.5)
            cause = next(step.cause for step in own if step.effective is False) or "no effective update"
            which = f"Step {own[0].step:,}" if len(own) == 1 else f"Steps {own[0].step:,} to {own[-1].step:,}"
            spans.append((start, round(max(end - start, 0.5), 1), round(max(share, 0.25), 2), f"{which}: {cause}"))
    return spans


def scores_chart(title: str, scores: Sequence[tuple[int, Estimate]]) -> Chart | None:
    """Means with their intervals, by step."""
    known = [(step, e.mean, e) for step, e in scores if e.mean is not None]
    if not known:
        return None
    margin = max(0.5, known[-1][0] / 30)
    x, x_ticks = _step_axis(-margin, known[-1][0] + margin)
    y, y_ticks = axis(finite(end for _, mean, e in known for end in (e.low, mean, e.high)), BOTTOM, TOP)
    chart = Chart(title, x, x_ticks, y_ticks, line="M" + "L".join(f"{x(step)},{y(mean)}" for step, mean, _ in known))
    for step, mean, e in known:
        low, high = (mean if end is None else end for end in (e.low, e.high))
        chart.whiskers.append((x(step), y(mean), y(low), y(high), f"Step {step:,}: {e.text()}"))
    return chart


def intervals(scores: Sequence[tuple[str, Estimate]]) -> list[dict[str, Any]]:
    """Named means and intervals on one scale, in percent of a row's width."""
    known = [(name, e.mean, e) for name, e in scores if e.mean is not None]
    if not known:
        return []
    x, _ = axis(finite(end for _, mean, e in known for end in (e.low, mean, e.high)), 2, 98)
    return [
        {"name": name, "text": e.text(), "mean": x(mean)}
        | {"low": x(mean if e.low is None else e.low), "high": x(mean if e.high is None else e.high)}
        for name, mean, e in known
    ]


def axis(values: Sequence[float], start: float, end: float) -> tuple[Scale, Ticks]:
    """A scale between round numbers that covers the values, and its ticks."""
    low, high = max(min(values), -1e300), min(max(values), 1e300)
    if high - low <= max(1e-5 * abs(high), 1e-300):
        low, high = (min(0, 2 * low), max(0, 2 * high)) if abs(high) > 1e-300 else (0, 1)
    unit = _round_unit((high - low) / 4)
    first, last = math.floor(low / unit + 1e-9), math.ceil(high / unit - 1e-9)
    scale = _scale(first * unit, last * unit, start, end)
    return scale, [(scale(n * unit), f"{n * unit:.6g}") for n in range(first, last + 1)]


def _step_axis(low: float, high: float) -> tuple[Scale, Ticks]:
    scale, unit = _scale(low, high, LEFT, RIGHT), max(1, round(_round_unit((high - low) / 5)))
    ticks = range(max(0, math.ceil(low / unit)) * unit, math.floor(high) + 1, unit)
    return scale, [(scale(tick), f"{tick:,}") for tick in ticks]


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: round(start + (min(max(value, low), high) - low) / (high - low) * (end - start), 1)


def _round_unit(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next((factor * power for factor in (1, 2, 5) if factor * power >= least), 10 * power)


def _paths(points: Sequence[Point], x: Scale, y: Scale) -> tuple[str, str, list[float]]:
    """The line through the bucket means, the outline of their ranges, and where a value is not finite."""
    line, spread, gaps, drawn = "", "", [], []
    for bucket in _buckets(points):
        at, seen = x((bucket[0][0] + bucket[-1][0]) / 2), finite(value for _, value in bucket)
        drawn.append((at, seen))
        if len(seen) < len(bucket):
            gaps.append(at)
    for has_values, group in groupby(drawn, key=lambda part: bool(part[1])):
        run = list(group)
        if has_values:
            line += "M" + "L".join(f"{at},{y(sum(seen) / len(seen))}" for at, seen in run) + "h0"
        if has_values and len(points) > MAX_POINTS:
            outline = [(at, max(seen)) for at, seen in run] + [(at, min(seen)) for at, seen in reversed(run)]
            spread += "M" + "L".join(f"{at},{y(value)}" for at, value in outline) + "Z"
    return line, spread, gaps


def _buckets(items: Sequence[T]) -> list[Sequence[T]]:
    size = max(1, math.ceil(len(items) / MAX_POINTS))
    return [items[at : at + size] for at in range(0, len(items), size)]


def _has_spike(values: Sequence[float]) -> bool:
    positive = [value for value in values if value > 0]
    return bool(positive) and min(values) >= 0 and max(positive) > _LOG_SCALE_FROM * median(positive)


def _log_axis(values: Sequence[float]) -> tuple[Scale, Ticks]:
    """A scale between powers of ten. Zero, and the lowest values of a very wide range, are drawn at its bottom."""
    high = math.ceil(math.log10(max(values)))
    low = max(math.floor(math.log10(min(value for value in values if value > 0))), high - _MAX_DECADES)
    scale = _scale(low, high, BOTTOM, TOP)
    powers = range(high, low - 1, -math.ceil((high - low) / 4))
    ticks = [(scale(power), f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}") for power in powers]
    return lambda value: scale(math.log10(value)) if value > 0 else BOTTOM, ticks


def _dead_share(steps: Sequence[SeriesStep]) -> float:
    return sum(step.effective is False for step in steps) / len(steps)
