"""Rules on a policy that degenerates: its reward, its entropy and its distance from the reference model."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.verify.health.curves import Curves
from expspec.verify.health.progress import reward_rose, task_solved

REWARD_HOLDS = Rule(
    "reward-holds",
    reason="If the reward falls far below its best, the final model is worse than an earlier checkpoint.",
    fix="Use a checkpoint from before the fall. To train on, lower the learning rate or raise the KL coefficient.",
)
ENTROPY_HOLDS = Rule(
    "entropy-holds",
    reason="A policy that became deterministic without solving the task no longer explores, so it cannot improve.",
    fix="Lower the learning rate, or raise the temperature, the upper clipping bound or the KL coefficient.",
)
ENTROPY_BOUNDED = Rule(
    "entropy-bounded",
    reason="A policy whose entropy multiplies is writing random tokens.",
    fix="Use a checkpoint from before the rise. Lower the learning rate or the entropy bonus, or add a KL term.",
)
KL_BOUNDED = Rule(
    "kl-bounded",
    reason="A policy that stays far from its reference has lost the model's language, or is exploiting the reward. "
    "Single spikes are harmless.",
    fix="Read the latest completions. Raise the KL coefficient or lower the learning rate, and check that the "
    "reference is the starting model.",
)

# Harder batches and noise cost a healthy run a few per cent of its best reward, not a third.
_LOST_SHARE = 1 / 3
# The best of ten windows is compared again and again while a run trains, so chance has many tries.
_FALL_IN_STANDARD_ERRORS = 5

# At 0.1 nats the likeliest token has a probability of about 98%. Some models start there, so it must also have fallen.
_LOW_ENTROPY = 0.1
_ENTROPY_FALL = 4
# Entropy often doubles in a healthy run, from a low start. 1.5 nats more is 4.5 times as many likely tokens.
_ENTROPY_GROWTH = 2
_ENTROPY_RISE = 1.5

# Nats per token. At 1 the reference finds the typical token e times less likely; healthy runs stay below half of that.
# Learning a short answer can take a policy further, so a rising reward is allowed 3.
_HIGH_KL = 1.0
_HIGH_KL_WHILE_IMPROVING = 3.0
# Nats per completion, as PPO logs it. Its usual targets are about 10, and a true KL is never below 0.
_HIGH_SEQUENCE_KL = 100.0
_NEGATIVE_SEQUENCE_KL = -1.0


def check_reward_holds(curves: Curves) -> Iterator[Finding]:
    reward = curves["reward"]
    if not reward.is_long:
        return
    best, end = max(reward.windows, key=lambda window: window.mean), reward.end
    is_large = best.mean - end.mean >= _LOST_SHARE * abs(best.mean)
    if is_large and reward.standard_errors(best, end) > _FALL_IN_STANDARD_ERRORS:
        message = (
            f"The reward collapsed: from {best.mean:.3g} in {curves.during(best)} to {end.mean:.3g} in "
            f"{curves.during(end)}."
        )
        yield REWARD_HOLDS.warn(message, steps=(best.steps[1], end.steps[1]), expected=best.mean, observed=end.mean)


def check_entropy_holds(curves: Curves) -> Iterator[Finding]:
    entropy = curves["entropy"]
    if not curves.series.has_rewards or not entropy.is_long:
        return
    end = entropy.end
    limit = min(_LOW_ENTROPY, entropy.start.median / _ENTROPY_FALL)
    # TRL logs exactly 0 if every token is masked.
    if not 0 < end.median < limit or reward_rose(curves) or task_solved(curves):
        return
    first = next(window for window in entropy.windows if window.median < limit)
    message = (
        f"The entropy collapsed, from {entropy.start.median:.3g} in {curves.during(entropy.start)} to "
        f"{end.median:.3g} in {curves.during(end)}, and the reward did not rise."
    )
    yield ENTROPY_HOLDS.warn(message, steps=(first.steps[0], end.steps[1]), expected=limit, observed=end.median)


def check_entropy_bounded(curves: Curves) -> Iterator[Finding]:
    entropy = curves["entropy"]
    if not curves.series.has_rewards or not entropy.is_long:
        return
    start = entropy.start
    limit = max(_ENTROPY_GROWTH * start.median, start.median + _ENTROPY_RISE)
    high = [window for window in entropy.windows if window.median > limit]
    recovered = entropy.end.median <= limit and reward_rose(curves)
    if not high or not start.median or recovered:
        return
    peak = max(high, key=lambda window: window.median)
    message = (
        f"The entropy exploded, from {start.median:.3g} in {curves.during(start)} to {peak.median:.3g} in "
        f"{curves.during(peak)}."
    )
    steps = high[0].steps[0], high[-1].steps[1]
    yield ENTROPY_BOUNDED.warn(message, steps=steps, expected=limit, observed=peak.median)


def check_kl(curves: Curves) -> Iterator[Finding]:
    if not curves.series.has_rewards:  # KTO logs another quantity as `kl`
        return
    if curves["kl"].is_long:
        kl, unit = curves["kl"], "token"
        limit = _HIGH_KL_WHILE_IMPROVING if reward_rose(curves) else _HIGH_KL
    elif curves["sequence_kl"].is_long:
        kl, unit, limit = curves["sequence_kl"], "completion", _HIGH_SEQUENCE_KL
    else:
        return
    start, end = kl.start, kl.end
    figures = (
        f"its median went from {start.median:.3g} nats per {unit} in {curves.during(start)} to {end.median:.3g} in "
        f"{curves.during(end)}"
    )
    if end.median > limit:
        steps = next(window for window in kl.windows if window.median > limit).steps[0], end.steps[1]
        message = f"The KL to the reference model ran away: {figures}."
        yield KL_BOUNDED.warn(message, steps=steps, expected=limit, observed=end.median)
    elif unit == "completion" and end.median < _NEGATIVE_SEQUENCE_KL:
        message = f"The KL to the reference model is negative, so its penalty has become a reward: {figures}."
        fix = "Sample from the policy as it is: turn off top-k, top-p, a minimum length and suppressed tokens."
        yield KL_BOUNDED.warn(message, steps=end.steps, fix=fix, expected=0, observed=end.median)
