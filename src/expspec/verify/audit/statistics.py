"""The figures that describe a run's course, and whether its loss diverged. For recorded steps and logs alike."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from expspec.core.findings import Finding, Table
from expspec.core.rules import Rule

LOSS_STABLE = Rule(
    "loss-stable",
    reason="A run whose loss climbed and stayed up did update the weights, and most likely ruined them.",
    fix="Lower the learning rate, add warm-up or clip gradients, and go on from a checkpoint before the rise.",
)

LAST_STEPS = 50


class Logged(Protocol):
    @property
    def step(self) -> int: ...
    @property
    def loss(self) -> float | None: ...
    @property
    def grad_norm(self) -> float | None: ...
    @property
    def metrics(self) -> Mapping[str, Any]: ...


def log_statistics(steps: Sequence[Logged], max_grad_norm: float | None) -> tuple[Table, dict[str, Any]]:
    """A table, and the same figures under the JSON key `statistics`. Non-finite values are left out.

    The mean loss comes from the steps themselves: a trainer's own covers only the last segment of a resumed run.
    """
    recent = list(itertools.takewhile(lambda step: step.step > steps[-1].step - LAST_STEPS, reversed(steps)))
    norms = finite(step.grad_norm for step in steps)
    clipped = sum(norm > max_grad_norm for norm in norms) / len(norms) if norms and max_grad_norm else None
    loss = mean(finite(step.loss for step in recent))
    accuracy = mean(finite(step.metrics.get("mean_token_accuracy") for step in recent))
    norm = median(norms) if norms else None
    span = f"last {LAST_STEPS} steps" if steps and steps[-1].step > LAST_STEPS else "all steps"
    rows = [
        (f"mean loss, {span}", loss, ".4g"),
        (f"token accuracy, {span}", accuracy, ".1%"),
        ("median gradient norm", norm, ".4g"),
        (f"clipping rate, at a norm of {max_grad_norm or 0:g}", clipped, ".1%"),
    ]
    table = Table(
        "Training", ("", ""), [(name, format(value, form)) for name, value, form in rows if value is not None]
    )
    figures = {
        "mean_loss_last_50": loss,
        "token_accuracy_last_50": accuracy,
        "median_grad_norm": norm,
        "clipping_rate": clipped,
        "max_grad_norm": max_grad_norm,
    }
    return table, {"statistics": figures}


def loss_findings(steps: Sequence[Logged]) -> list[Finding]:
    """A warning where the loss ends far above its best stretch, by more than its own noise explains."""
    logged = [step for step in steps if step.loss and math.isfinite(step.loss)]
    losses = finite(step.loss for step in logged)
    if len(losses) < 4:
        return []
    width, noise = _window(losses), _noise(losses)
    end = median(losses[-width:])
    best, at = min((median(losses[start : start + width]), start) for start in range(0, len(losses) - width + 1, width))
    # The first loss is the untrained model's, and the only low one where the very first update did the harm.
    # The noise of a loss that exploded is as large as the loss, so a rise of 5, to five times the value, always counts.
    if end > 2 * losses[0] and end - losses[0] > min(8 * noise, max(5, 4 * losses[0])) and losses[0] < best:
        best, at = losses[0], 0
    if end - best > max(0.5 * abs(best), 0.5, min(4 * noise, max(5, 4 * best))):
        message = f"The loss diverged: from {best:.3g} around step {logged[at].step:,} to {end:.3g} at the end."
        return [LOSS_STABLE.warn(message, expected=best, observed=end)]
    return [LOSS_STABLE.ok("The loss did not diverge.")]


def fall(values: Sequence[float]) -> float:
    """How far the last values lie below the first; 0 unless that is well beyond their noise."""
    if len(values) < 4:
        return 0.0
    width = _window(values)
    drop = median(values[:width]) - median(values[-width:])
    return drop if drop > 5 * _noise(values) / math.sqrt(width) else 0.0


def finite(values: Iterable[Any]) -> list[float]:
    return [value for value in values if isinstance(value, int | float) and math.isfinite(value)]


def mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def median(values: Sequence[float]) -> float:
    ordered = sorted(values)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def _window(values: Sequence[float]) -> int:
    return min(max(3, len(values) // 10), len(values) // 2, 200)


def _noise(values: Sequence[float]) -> float:
    return median([abs(after - before) for before, after in itertools.pairwise(values)])
