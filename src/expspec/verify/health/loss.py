"""Rules on the training loss, the held-out loss and preference margins."""

import math
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.verify.health.curves import Curve, Curves, finite_curve
from expspec.verify.steps.statistics import MIN_VALUES, divergence

STABLE = Rule(
    "loss-stable",
    reason="A run whose loss rose and stayed high did update the weights, but most likely made the model worse.",
    fix="Lower the learning rate, add warm-up or clip gradients, and restart from a checkpoint before the rise.",
)
BELOW_CHANCE = Rule(
    "loss-below-chance",
    reason="A loss that stays at that of a uniform guess shows that the model learns nothing from its input.",
    fix="Check that the pretrained weights were loaded, that the tokenizer is the model's, and that the labels match "
    "the inputs.",
)
ABOVE_ZERO = Rule(
    "loss-above-zero",
    reason="A cross-entropy of exactly 0 comes from a batch without supervised tokens, or from a NaN that was logged "
    "as 0.",
    fix="Check the labels of one batch: raise the length limit until the answers fit, and check the loss mask.",
)
HELD_OUT_STABLE = Rule(
    "held-out-loss-stable",
    reason="Once the held-out loss climbs, the model is overfitting, and an earlier checkpoint is better.",
    fix="Use the checkpoint with the lowest held-out loss, as `eval.export: best` does, or train for fewer epochs.",
)
MARGINS_GROW = Rule(
    "margins-grow",
    reason="If the margin stays at 0, the model prefers the chosen answers no more than its reference does.",
    fix="Check that chosen and rejected still differ after truncation, that the reference is not the model being "
    "trained, and that the learning rate is high enough.",
)

# A uniform guess costs the logarithm of the vocabulary's size. A log does not give that, so this covers 8,000 to
# 440,000 tokens. Some trainers log a multiple of the loss, which a token accuracy above chance gives away.
_CHANCE_LOSS = (9.0, 13.0)
_CHANCE_ACCURACY = 0.05
# A choice between two, as a reward model makes, costs ln 2 by chance.
_COIN_TOLERANCE = 0.005
# A loss that fell by less than this share is flat.
_FLAT = 0.05

# Logs round the loss to four decimals. A 0 is that rounding if the loss came down to it, or its gradient is tiny.
_TINY_LOSS = 0.01
_TINY_GRADIENT = 0.05
_ZERO_SHARE = 0.1
_MIN_ZEROS = 3

# Held-out loss wavers by a few per cent. One evaluation alone must be clearly worse, and near 0 a share means little.
_CLIMB = 0.1
_CLIMB_AT_ONCE = 0.25
_MIN_CLIMB = 0.02

# This margin moves DPO's loss by less than 1% from its starting value of ln 2.
_NO_MARGIN = 0.01


def check_loss_stable(curves: Curves) -> Iterator[Finding]:
    """Warn if the loss ends far above its lowest level. That of a policy gradient measures no quality."""
    loss = finite_curve(curves.series.steps, lambda entry: entry.loss or None)
    if curves.series.has_rewards or len(loss) < MIN_VALUES:
        return
    if diverged := divergence(loss.values):
        index, best, end = diverged
        steps = loss.entries[index].step, loss.steps[1]
        message = f"The loss diverged: from {best:.3g} around step {steps[0]:,} to {end:.3g} at the end."
        yield STABLE.warn(message, steps=steps, expected=best, observed=end)
    else:
        yield STABLE.ok("The loss did not diverge.")


def check_loss_at_chance(curves: Curves) -> Iterator[Finding]:
    loss = curves["loss"]
    if curves.series.has_rewards or curves["margin"] or not loss.is_long:
        return
    late, accuracy = loss.second_half, curves["accuracy"]
    if divergence(loss.values):  # `loss-stable` reports it
        return
    predicts = bool(accuracy) and accuracy.end.mean > _CHANCE_ACCURACY
    if _CHANCE_LOSS[0] <= late.median <= _CHANCE_LOSS[1] and not predicts and not _fell(late):
        guess = f"a uniform guess among {math.exp(late.median):,.0f} tokens"
    elif all(abs(window.median - math.log(2)) < _COIN_TOLERANCE for window in late.windows):
        guess = "a guess between two choices"
    else:
        return
    message = f"The loss stayed flat at {late.median:.4g} in {curves.during(late)}, which is chance: {guess}."
    yield BELOW_CHANCE.warn(message, steps=late.steps, observed=late.median)


def check_zero_loss(curves: Curves) -> Iterator[Finding]:
    loss = curves["loss"]
    # In GRPO a loss of 0 is normal. A run with neither a loss nor a gradient fails anyway.
    if curves.series.has_rewards or not (any(loss.values) or any(curves["grad_norm"].values)):
        return
    zeros, previous = [], math.inf
    for index, (entry, value) in enumerate(zip(loss.entries, loss.values, strict=True)):
        norm, previous = entry.grad_norm or 0.0, abs(value) or previous
        is_rounded = previous < _TINY_LOSS or 0 < norm < _TINY_GRADIENT
        if value == 0 and math.isfinite(norm) and not is_rounded:
            zeros.append(index)
    if len(zeros) >= max(_MIN_ZEROS, _ZERO_SHARE * len(loss)):
        stretch = loss[zeros[0] : zeros[-1] + 1]
        message = f"The loss was exactly 0 in {len(zeros):,} of {len(loss):,} entries, in {curves.during(stretch)}."
        yield ABOVE_ZERO.warn(message, steps=stretch.steps, observed=len(zeros) / len(loss))


def check_held_out_loss(curves: Curves) -> Iterator[Finding]:
    points = [point for point in curves.series.held_out if math.isfinite(point.loss)]
    if curves.series.has_rewards or curves.series.exports_best or len(points) < 2:
        return
    best, last = min(points, key=lambda point: point.loss), points[-1]
    rise_before = points[-2].loss - best.loss
    share = _CLIMB if rise_before > _CLIMB / 2 * best.loss else _CLIMB_AT_ONCE
    if last.loss - best.loss > max(share * abs(best.loss), _MIN_CLIMB):
        message = (
            f"The held-out loss climbed from {best.loss:.3g} at step {best.step:,} to {last.loss:.3g} at step "
            f"{last.step:,}, as in overfitting."
        )
        yield HELD_OUT_STABLE.warn(message, steps=(best.step, last.step), expected=best.loss, observed=last.loss)


def check_margins(curves: Curves) -> Iterator[Finding]:
    margin, loss = curves["margin"], curves["loss"]
    if not margin.is_long or max(margin.second_half.mean, margin.end.mean) >= _NO_MARGIN:
        return
    if loss.is_long and _fell(loss):  # ORPO and CPO have no reference, and learn with margins as small as this
        return
    late = margin.second_half
    message = (
        f"The preference margin is stuck: chosen answers scored {late.mean:.2g} above rejected ones in "
        f"{curves.during(late)}, and the loss did not fall."
    )
    yield MARGINS_GROW.warn(message, steps=late.steps, expected=_NO_MARGIN, observed=late.mean)


def _fell(loss: Curve) -> bool:
    return loss.end.median < (1 - _FLAT) * loss.start.median
