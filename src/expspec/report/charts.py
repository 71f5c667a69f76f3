"""Computing the coordinates of the HTML report's charts, which the templates draw."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from expspec.features.evaluation.intervals import Estimate
from expspec.record.events import Step
from expspec.verify.steps.statistics import finite

LEFT, RIGHT, TOP, BOTTOM = 52, 468, 8, 168
MAX_POINTS = 300

Scale = Callable[[float], float]


@dataclass
class Chart:
    """The shapes of one SVG chart.

    `dead` has the x, width, fraction of dead steps and caption of each shaded span. `whiskers` has the x, y, interval
    ends and caption of each score.
    """

    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    line: str = ""
    spread: str = ""
    dead: list[tuple[float, float, float, str]] = field(default_factory=list)
    resumes: list[float] = field(default_factory=list)
    whiskers: list[tuple[float, float, float, float, str]] = field(default_factory=list)
    left: int = LEFT
    right: int = RIGHT
    top: int = TOP
    bottom: int = BOTTOM
    height: int = BOTTOM - TOP


def curves(steps: Sequence[Step], resumes: Sequence[int] = ()) -> list[Chart]:
    """A chart for each metric that the steps have, the most informative first."""
    metrics = {
        "Reward": [step.metrics.get("reward") for step in steps],
        "Loss": [step.loss for step in steps],
        "Token accuracy": [step.metrics.get("mean_token_accuracy") for step in steps],
        "Gradient norm": [step.grad_norm for step in steps],
        "Learning rate": [step.learning_rate for step in steps],
    }
    return [curve(title, steps, values, resumes) for title, values in metrics.items() if finite(values)]


def curve(title: str, steps: Sequence[Step], values: Sequence[Any], resumes: Sequence[int] = ()) -> Chart:
    """Chart one metric. A long run is drawn as bucket means with their range, so that spikes stay visible."""
    size = math.ceil(len(steps) / MAX_POINTS)
    parts = [(steps[at : at + size], finite(values[at : at + size])) for at in range(0, len(steps), size)]
    x, x_ticks = _step_axis(steps[0].step - 0.5, max(steps[0].step, steps[-1].step) + 0.5)
    y, y_ticks = axis(finite(values), BOTTOM, TOP)
    chart = Chart(title, x_ticks, y_ticks, resumes=[x(step + 0.5) for step in resumes])
    for has_values, run in groupby(parts, key=lambda part: bool(part[1])):
        points = [(x((part[0].step + part[-1].step) / 2), seen) for part, seen in run if has_values]
        if points:
            chart.line += "M" + "L".join(f"{at},{y(sum(seen) / len(seen))}" for at, seen in points) + "h0"
        if points and size > 1:
            outline = [(at, max(seen)) for at, seen in points] + [(at, min(seen)) for at, seen in reversed(points)]
            chart.spread += "M" + "L".join(f"{at},{y(value)}" for at, value in outline) + "Z"
    for share, span in groupby((part for part, _ in parts), key=_dead_share):
        own = [step for part in span for step in part]
        if share:
            start, end = x(own[0].step - 0.5), x(own[-1].step + 0.5)
            cause = next(step.cause for step in own if not step.effective) or "no effective update"
            which = f"Step {own[0].step:,}" if len(own) == 1 else f"Steps {own[0].step:,} to {own[-1].step:,}"
            chart.dead.append((start, round(max(end - start, 0.5), 1), round(max(share, 0.25), 2), f"{which}: {cause}"))
    return chart


def scores_chart(title: str, scores: Sequence[tuple[int, Estimate]]) -> Chart | None:
    """Means with their intervals, by step."""
    known = [(step, e.mean, e) for step, e in scores if e.mean is not None]
    if not known:
        return None
    margin = max(0.5, known[-1][0] / 30)
    x, x_ticks = _step_axis(-margin, known[-1][0] + margin)
    y, y_ticks = axis(finite(end for _, mean, e in known for end in (e.low, mean, e.high)), BOTTOM, TOP)
    chart = Chart(title, x_ticks, y_ticks, line="M" + "L".join(f"{x(step)},{y(mean)}" for step, mean, _ in known))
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


def axis(values: Sequence[float], start: float, end: float) -> tuple[Scale, list[tuple[float, str]]]:
    """A scale between round numbers that covers the values, and its ticks."""
    low, high = max(min(values), -1e300), min(max(values), 1e300)
    if high - low <= max(1e-5 * abs(high), 1e-300):
        low, high = (min(0, 2 * low), max(0, 2 * high)) if abs(high) > 1e-300 else (0, 1)
    unit = _round_unit((high - low) / 4)
    first, last = math.floor(low / unit + 1e-9), math.ceil(high / unit - 1e-9)
    scale = _scale(first * unit, last * unit, start, end)
    return scale, [(scale(n * unit), f"{n * unit:.6g}") for n in range(first, last + 1)]


def _step_axis(low: float, high: float) -> tuple[Scale, list[tuple[float, str]]]:
    scale, unit = _scale(low, high, LEFT, RIGHT), max(1, round(_round_unit((high - low) / 6)))
    ticks = range(max(0, math.ceil(low / unit)) * unit, math.floor(high) + 1, unit)
    return scale, [(scale(tick), f"{tick:,}") for tick in ticks]


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: round(start + (min(max(value, low), high) - low) / (high - low) * (end - start), 1)


def _round_unit(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next((factor * power for factor in (1, 2, 5) if factor * power >= least), 10 * power)


def _dead_share(steps: Sequence[Step]) -> float:
    return sum(not step.effective for step in steps) / len(steps)
