"""Counting the steps that had a training signal, and why the others had none."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from expspec.record.series import Series, SeriesStep
from expspec.verify.steps import truncation
from expspec.verify.steps.statistics import fall, finite


@dataclass(frozen=True)
class Cause:
    """Why a step was not effective. `text` completes a sentence."""

    text: str
    fix: str | None = None


NO_REWARD = Cause("every reward was None or NaN", "Make the reward function return a number for each completion.")
TOOLS_FAILED = Cause(
    "every tool call failed, so all episodes of a group got the same reward",
    "Call the environment's tools yourself to see the error: TRL catches their exceptions.",
)
_VARY = "GRPO learns from differences within a group. Make the reward depend on the completion, or use easier prompts."
CONSTANT_REWARD = Cause("the reward was constant within every group", _VARY)
PER_PROMPT = Cause("the reward differed between prompts but was constant within every group", _VARY)
ROUNDING_ERROR = Cause("the rewards of a group differed only by rounding error, which the optimizer scales up", _VARY)
TRUNCATED = Cause(
    "every completion was truncated and masked out of the loss",
    "Raise max_completion_length, check the end-of-sequence token, or turn mask_truncated_completions off.",
)
CUT_OFF = Cause(
    "the completions were truncated at the length limit, so all of a group got the same reward", truncation.FIX
)
NO_TOKENS = Cause(
    "the loss and the gradient were 0, as when truncation or masking leaves no supervised token",
    "Raise max_length until the answers fit, and check the labels of one batch.",
)
NO_GRADIENT = Cause(
    "the gradient was zero", "Check that some parameters are trainable (not frozen), and that the data reaches them."
)
NOT_FINITE = Cause("the gradient was NaN or infinite", "Lower the learning rate, or use bf16 in place of fp16.")
NO_RATE = Cause("the learning rate was 0", "Set a learning rate above 0, and take more steps than the warm-up lasts.")

# float32 rewards are exact to about 1e-7 of their size, and TRL divides a group's error by its spread plus 1e-4.
_ROUNDING = 1e-6
_ROUNDING_ADVANTAGE = 2.5e-3
# The reward sizes between which the limits for rounding error grow with the reward.
_SPREAD_MIN_REWARD = 0.1
_GRADIENT_MIN_REWARD, _GRADIENT_MAX_REWARD = 1.0, 100.0
_ADVANTAGE_MAX_REWARD = 4.0
# Rounding error gives a gradient norm of at most so many times the advantage, and so many times the loss.
_NORM_PER_ADVANTAGE, _NORM_PER_ADVANTAGE_WITH_KL = 2, 8
_NORM_PER_LOSS = 5
# A loss below this, per unit of reward, is what healthy advantages leave when they cancel out.
_CANCELLED_LOSS = 10 * _ROUNDING

_ALL_GROUPS = 1 - 1e-9
# Assumed shares of groups with equal rewards, for logs without `frac_reward_zero_std`.
_TYPICAL_FLAT_SHARE, _HIGH_FLAT_SHARE = 0.5, 0.9
_NEGLIGIBLE_CHANCE = 1e-3
# The relative fall of the loss that shows training without a logged gradient norm, and despite a norm of 0.
_FALL_WITHOUT_NORM, _FALL_DESPITE_ZERO_NORM = 0.1, 0.3
_MIN_ENTRIES_FOR_REWARD_TREND = 20
# In nats per completion: more than bf16 arithmetic gives for two copies of one model.
_MIN_SEQUENCE_KL_RISE = 0.5


@dataclass
class Signal:
    """Step counts. They are estimates if a log entry covers several steps.

    A `plausible` step shows no problem, but has no logged gradient either. `doubt` is set if the steps counted as
    effective may be rounding error, and explains why.
    """

    effective: int = 0
    plausible: int = 0
    causes: Counter[Cause] = field(default_factory=Counter)
    doubt: str | None = None

    @property
    def steps(self) -> int:
        return self.effective + self.plausible + self.causes.total()


def count_signal(series: Series, *, weights_changed: bool = False) -> Signal:
    """Count a record's steps, or estimate a log's. `weights_changed` makes the plausible steps effective."""
    if series.is_record:
        causes = Counter(Cause(step.cause or "no cause was recorded") for step in series.steps if not step.effective)
        return Signal(effective=len(series.steps) - causes.total(), causes=causes)
    signal = _estimate(series)
    if weights_changed:
        signal.effective, signal.plausible = signal.effective + signal.plausible, 0
    return signal


def _estimate(log: Series) -> Signal:
    signal = Signal()
    entries, rewarded = log.steps, log.has_rewards
    if not entries and log.summary and log.steps_taken and (cause := _reward_cause(log.summary)):
        signal.causes[cause] = log.steps_taken
    rate_seen = any(entry.learning_rate for entry in entries)
    gradient_seen = any(entry.grad_norm for entry in entries)
    # Some DeepSpeed versions log a norm of 0 throughout a run that learns.
    only_zeros = not gradient_seen and any(entry.grad_norm == 0 for entry in entries)
    norm_unreliable = only_zeros and not rewarded and _loss_fell(entries, by=_FALL_DESPITE_ZERO_NORM)
    signal_between_entries = rewarded and (gradient_seen or _chance_of_missing_signal(entries) > _NEGLIGIBLE_CHANCE)
    rollout = None
    for entry in entries:
        # A rollout's rewards are logged once, however many steps train on it.
        rollout = entry if entry.has_rewards else rollout
        covers_several = entry.span > 1
        cause = _reward_cause(rollout) if rollout else None
        cause = cause or _rate_cause(entry, log, rate_seen) or _gradient_cause(entry, rollout, norm_unreliable)
        if cause is NO_GRADIENT and covers_several and signal_between_entries and entry.flat_groups != 0:
            good = _steps_with_spread(entry, groups=1)
            signal.effective += good
            signal.causes[CONSTANT_REWARD] += entry.span - good
        elif cause:
            signal.causes[cause] += entry.span
        elif entry.grad_norm is None or norm_unreliable or (entry.learning_rate == 0 and not rate_seen):
            signal.plausible += entry.span
        else:
            # A KL term gives every step a gradient, so the last step's says nothing about the others.
            good = _steps_with_spread(entry, groups=2) if covers_several and entry.kl else entry.span
            signal.effective += good
            signal.causes[CONSTANT_REWARD] += entry.span - good
    if signal.causes[PER_PROMPT]:
        signal.causes[PER_PROMPT] += signal.causes.pop(CONSTANT_REWARD, 0)
    if rewarded and _truncation_explains_ties(entries):
        signal.causes[CUT_OFF] = sum(signal.causes.pop(tie, 0) for tie in (CONSTANT_REWARD, PER_PROMPT, ROUNDING_ERROR))
    signal.causes = +signal.causes
    if signal.plausible and not norm_unreliable and _shows_learning(entries, rewarded):
        signal.effective, signal.plausible = signal.effective + signal.plausible, 0
    if signal.effective and rewarded:
        _detect_rounding_error(entries, signal)
    return signal


def _reward_cause(entry: SeriesStep) -> Cause | None:
    spread, size = entry.reward_std, abs(entry.reward or 0.0)
    if spread is not None and math.isnan(spread) and (entry.reward is None or math.isnan(size)):
        return NO_REWARD
    within_rounding = spread is not None and spread <= _ROUNDING * max(size, _SPREAD_MIN_REWARD)
    if not within_rounding and (entry.flat_groups or 0) < _ALL_GROUPS:
        return None
    if entry.tool_failures == 1:
        return TOOLS_FAILED
    if not within_rounding:
        return PER_PROMPT if spread else CONSTANT_REWARD
    return ROUNDING_ERROR if spread and entry.flat_groups != 1 else CONSTANT_REWARD


def _truncation_explains_ties(entries: Sequence[SeriesStep]) -> bool:
    tied = [entry for entry in entries if entry.has_rewards and _reward_cause(entry)]
    shares, lengths = finite(entry.truncated for entry in tied), finite(entry.length for entry in tied)
    if not shares and (limit := truncation.length_limit(finite(entry.length for entry in entries))):
        shares = [float(length == limit) for length in lengths]
    if not shares:
        return False
    reward = max(finite(entry.reward for entry in tied), default=None)
    return truncation.explains_equal_rewards(sum(shares) / len(shares), max(lengths, default=None), reward)


def _shows_learning(entries: Sequence[SeriesStep], rewarded: bool) -> bool:
    """Whether a log without gradient norms shows updates. PPO's has none, but its KL to the reference starts at 0."""
    if not rewarded:
        return _loss_fell(entries, by=_FALL_WITHOUT_NORM)
    drift = [-kl for kl in finite(entry.sequence_kl for entry in entries)]
    return _reward_rose(entries) or fall(drift) > _MIN_SEQUENCE_KL_RISE


def _reward_size(entry: SeriesStep) -> float:
    """An estimate of the largest reward in the batch: the mean plus two standard deviations."""
    return abs(entry.reward or 0) + 2 * (entry.reward_std or 0)


def _rate_cause(entry: SeriesStep, log: Series, rate_seen: bool) -> Cause | None:
    if entry.learning_rate != 0:
        return None
    # Older trainers log the next step's rate, which is 0 at the end of a schedule.
    at_end = entry.step > 1 and entry.step == log.planned_steps and (rate_seen or len(log.steps) == 1)
    return None if at_end or (entry.span > 1 and rate_seen) else NO_RATE


def _gradient_cause(entry: SeriesStep, rollout: SeriesStep | None, norm_unreliable: bool) -> Cause | None:
    norm = entry.grad_norm
    if not math.isfinite((entry.loss or 0.0) if norm is None else norm):
        return NOT_FINITE
    if rollout is None:
        if entry.loss == 0 and not norm:
            return NO_TOKENS
        return NO_GRADIENT if norm == 0 and not norm_unreliable else None
    # Without per-group scaling of the advantages, rounding error is not amplified.
    if norm is None or norm > _ROUNDING * min(_GRADIENT_MAX_REWARD, max(_GRADIENT_MIN_REWARD, _reward_size(rollout))):
        return None
    if norm:
        return ROUNDING_ERROR
    if rollout.truncated == 1 and not entry.loss and not entry.entropy:
        return TRUNCATED
    # With batch-level scaling the log does not show groups with equal rewards. A frozen model would still have a loss.
    return PER_PROMPT if entry.loss == 0 and rollout.flat_groups == 0 else NO_GRADIENT


def _steps_with_spread(entry: SeriesStep, groups: int) -> int:
    """Estimate how many of the entry's steps had a group with differing rewards, at `groups` groups per step."""
    share = 1 - (_TYPICAL_FLAT_SHARE if entry.flat_groups is None else entry.flat_groups)
    return max(1, round(entry.span * min(1.0, groups * share)))


def _chance_of_missing_signal(entries: Sequence[SeriesStep]) -> float:
    """The probability that only steps with equal rewards were logged, although others had differing rewards."""
    return math.prod(_HIGH_FLAT_SHARE if entry.flat_groups is None else entry.flat_groups for entry in entries)


def _loss_fell(entries: Sequence[SeriesStep], by: float) -> bool:
    losses = finite(entry.loss or None for entry in entries)
    return bool(losses) and fall(losses) > by * abs(losses[0])


def _detect_rounding_error(entries: Sequence[SeriesStep], signal: Signal) -> None:
    """Detect a reward that depends only on the prompt, where float32 rounding leaves tiny nonzero advantages.

    `reward_std` is over the whole batch and `frac_reward_zero_std` is 0, so both look healthy. But the advantages are
    about 1e-4 instead of 1, and so are the loss and the gradient norm at every step.
    """
    spread = [e for e in entries if e.flat_groups is not None and e.grad_norm and not _reward_cause(e)]
    size = min(_ADVANTAGE_MAX_REWARD, max(finite(map(_reward_size, spread)), default=0))
    ceiling, with_kl = _ROUNDING_ADVANTAGE * size, any(entry.kl for entry in spread)
    losses, norms = finite(entry.loss for entry in spread), finite(entry.grad_norm for entry in spread)
    max_norm = ceiling * (_NORM_PER_ADVANTAGE_WITH_KL if with_kl else _NORM_PER_ADVANTAGE)
    if not losses or not norms or max(map(abs, losses)) > ceiling or max(norms) > max_norm:
        return
    # A KL term makes a small loss too, but never a negative one. Healthy advantages may also cancel to exactly 0.
    loss = -min(losses) if with_kl else median([abs(loss) for loss in losses])
    if loss < _CANCELLED_LOSS * size or _reward_rose(spread):
        return
    if len(spread) >= 2 and not with_kl and median(norms) <= _NORM_PER_LOSS * loss:
        signal.causes[ROUNDING_ERROR] += signal.effective
        signal.effective = 0
    else:
        signal.doubt = "The loss and the gradient are no larger than rounding error in equal rewards would make them."


def _reward_rose(entries: Sequence[SeriesStep]) -> bool:
    return len(entries) >= _MIN_ENTRIES_FOR_REWARD_TREND and fall(finite(-(entry.reward or 0) for entry in entries)) > 0
