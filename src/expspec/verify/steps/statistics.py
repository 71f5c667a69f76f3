"""Summary statistics of a series, and the tests for a falling and for a diverging loss."""

import itertools
import math
from collections.abc import Iterable, Sequence
from statistics import mean, median

from expspec.core.findings import Table
from expspec.record.series import Series

LAST_STEPS = 50
MIN_VALUES = 4
"""The fewest values in which a trend is looked for."""

_FALL_IN_STANDARD_ERRORS = 5
# A loss has diverged if it rose by half its value, by at least 0.5, and by several times its step-to-step noise.
_MIN_RELATIVE_RISE = 0.5
_MIN_RISE = 0.5
_RISE_IN_NOISES = 4
# An exploded loss is as noisy as it is large, so a rise by 5 that is also a rise to five times the value always counts.
_CERTAIN_RISE = 5
_CERTAIN_RELATIVE_RISE = 4


def training_statistics(series: Series) -> tuple[Table, dict[str, float | None]]:
    """A table, and the same values for the JSON key `statistics`. Non-finite values are left out.

    The mean loss is computed from the steps, because a trainer's own covers only the last launch of a resumed run.
    """
    steps, max_grad_norm = series.steps, series.max_grad_norm
    recent = list(itertools.takewhile(lambda step: step.step > steps[-1].step - LAST_STEPS, reversed(steps)))
    norms = finite(step.grad_norm for step in steps)
    losses, accuracies = finite(step.loss for step in recent), finite(step.accuracy for step in recent)
    loss = mean(losses) if losses else None
    accuracy = mean(accuracies) if accuracies else None
    norm = median(norms) if norms else None
    clipped = sum(norm > max_grad_norm for norm in norms) / len(norms) if norms and max_grad_norm else None
    span = f"last {LAST_STEPS} steps" if steps and steps[-1].step > LAST_STEPS else "all steps"
    rows = [
        (f"mean loss, {span}", loss, ".4g"),
        (f"token accuracy, {span}", accuracy, ".1%"),
        ("median gradient norm", norm, ".4g"),
        (f"steps whose gradient was clipped, at a norm of {max_grad_norm or 0:g}", clipped, ".1%"),
    ]
    table = Table(
        "Training", ("", ""), [(name, format(value, form)) for name, value, form in rows if value is not None]
    )
    return table, {
        "mean_loss_last_50": loss,
        "token_accuracy_last_50": accuracy,
        "median_grad_norm": norm,
        "clipping_rate": clipped,
        "max_grad_norm": max_grad_norm,
    }


def divergence(losses: Sequence[float]) -> tuple[int, float, float] | None:
    """If the loss diverged: the index of its lowest window, its value there, and its value at the end."""
    width, noise = window_width(losses), _noise(losses)
    first, end = losses[0], median(losses[-width:])
    best, at = min((median(losses[start : start + width]), start) for start in range(0, len(losses) - width + 1, width))

    def significant_rise(start: float, noises: int) -> float:
        return min(noises * noise, max(_CERTAIN_RISE, _CERTAIN_RELATIVE_RISE * start))

    # If the very first update did the harm, only the first loss is low. A single value needs twice the margin.
    if first < best and end > 2 * first and end - first > significant_rise(first, 2 * _RISE_IN_NOISES):
        best, at = first, 0
    if end - best > max(_MIN_RELATIVE_RISE * abs(best), _MIN_RISE, significant_rise(best, _RISE_IN_NOISES)):
        return at, best, end
    return None


def fall(values: Sequence[float]) -> float:
    """How far the last values are below the first ones, or 0 if noise could explain it."""
    if len(values) < MIN_VALUES:
        return 0.0
    width = window_width(values)
    drop = median(values[:width]) - median(values[-width:])
    return drop if drop > _FALL_IN_STANDARD_ERRORS * _noise(values) / math.sqrt(width) else 0.0


def finite(values: Iterable[object]) -> list[float]:
    return [value for value in values if isinstance(value, int | float) and math.isfinite(value)]


def window_width(values: Sequence[float]) -> int:
    """A tenth of the values, between 3 and 200, and at most half of them."""
    return min(max(3, len(values) // 10), max(1, len(values) // 2), 200)


def _noise(values: Sequence[float]) -> float:
    return median(abs(after - before) for before, after in itertools.pairwise(values))
