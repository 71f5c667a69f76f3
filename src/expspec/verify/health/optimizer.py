"""Rules on the gradient and on the learning rate's schedule."""

import itertools
import math
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.verify.health.curves import Curve, Curves

GRADIENTS_FINITE = Rule(
    "gradients-finite",
    reason="A step with a NaN or infinite gradient is skipped, so its batch is never learnt from.",
    fix="Use bf16 instead of fp16, lower the learning rate, and look for rows or rewards that are not finite.",
)
RATE_CONTINUES = Rule(
    "learning-rate-continues",
    reason="A learning rate that climbs back in mid-schedule shows a resume without the scheduler's state, and most "
    "likely without the optimizer's.",
    fix="Resume from a whole checkpoint, with optimizer.pt and scheduler.pt, and do not load only its weights.",
)

# An fp16 loss scaler starts at 2**16 and halves until the gradients fit. After that it skips about 1 step in 2,000.
_SCALER_STEPS = 16
_SKIPPED_SHARE = 0.05
_MIN_SKIPPED = 4

# As shares of the peak rate: a climb that no rounding explains, and the rate at which a schedule has run out.
_RESTART = 0.25
_RUN_OUT = 0.05
# Restarts whose distances differ by less than this are the cycles of one schedule. The first also has the warm-up.
_CYCLE_TOLERANCE = 1.3
# A schedule that ran out, and is followed by one at least this many times as long, was extended on purpose.
_EXTENSION = 2


def check_gradients_finite(curves: Curves) -> Iterator[Finding]:
    entries = [entry for entry in curves.series.steps if entry.grad_norm is not None]
    finite = [math.isfinite(entry.grad_norm or 0) for entry in entries]
    if all(finite) or not any(finite):
        return
    # A gradient that stays non-finite up to the end is a failure, which another rule reports.
    first, stop = finite.index(True), len(finite) - finite[::-1].index(True)
    scaler_was_settling = first == 0 or entries[first - 1].step <= _SCALER_STEPS
    at = [index for index in range(first if scaler_was_settling else 0, stop) if not finite[index]]
    if len(at) >= max(_MIN_SKIPPED, _SKIPPED_SHARE * len(entries)):
        stretch = Curve(entries, finite)[at[0] : at[-1] + 1]
        message = (
            f"The gradient was NaN or infinite in {len(at):,} of {len(entries):,} entries, in {curves.during(stretch)}."
        )
        share = len(at) / len(entries)
        yield GRADIENTS_FINITE.warn(message, steps=stretch.steps, expected=_SKIPPED_SHARE, observed=share)


def check_rate_restarts(curves: Curves) -> Iterator[Finding]:
    series, rate = curves.series, curves["learning_rate"]
    if not rate.is_long or (series.is_record and not series.resumed_at):
        return
    climbs = list(_climbs(rate))
    if series.is_record:
        climbs = [climb for climb in climbs if any(abs(climb.entries[0].step - at) <= 1 for at in series.resumed_at)]
    if not climbs or _is_planned(rate, climbs):
        return
    climb = climbs[0]
    message = (
        f"The learning rate restarted: it had come down to {climb.values[0]:.3g}, and climbed back to "
        f"{climb.values[-1]:.3g} in {curves.during(climb)}."
    )
    yield RATE_CONTINUES.warn(message, steps=climb.steps, expected=climb.values[0], observed=climb.values[-1])


def _climbs(rate: Curve) -> Iterator[Curve]:
    """Each rise of the rate, from its lowest to its highest value, apart from the warm-up at the start."""
    values, least = rate.values, _RESTART * max(rate.values)
    first = 0
    for rises, pairs in itertools.groupby(after > before for before, after in itertools.pairwise(values)):
        last = first + sum(1 for _ in pairs)
        if rises and values[last] - values[first] > least > 0 and max(values[: first + 1]) > values[first]:
            yield rate[first : last + 1]
        first = last


def _is_planned(rate: Curve, climbs: list[Curve]) -> bool:
    """Whether the restarts are the cycles of a cyclic schedule, or the extension of a finished run."""
    starts = [rate.steps[0], *(climb.entries[0].step for climb in climbs)]
    lengths = [after - before for before, after in itertools.pairwise(starts)]
    if len(climbs) > 1:
        return max(lengths) <= _CYCLE_TOLERANCE * min(lengths)
    ran_out = climbs[0].values[0] <= _RUN_OUT * max(rate.values) and len(climbs[0]) == 2
    return ran_out and rate.steps[1] - starts[-1] >= _EXTENSION * lengths[0]
