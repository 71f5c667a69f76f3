"""Which logged steps could teach something, and why the others could not."""

import math
from collections import Counter
from dataclasses import dataclass, field

from expspec.verify.audit.entries import Entry, Log
from expspec.verify.audit.statistics import fall, finite, median


@dataclass(frozen=True)
class Cause:
    """Why a step was not effective, as the end of a sentence."""

    text: str
    fix: str | None = None


NO_REWARD = Cause("every reward was None or NaN", "Make the reward function return a number for each completion.")
TOOLS_FAILED = Cause(
    "every tool call failed, so all episodes of a group got the same reward",
    "Call the environment's tools by hand: TRL swallows their exceptions.",
)
_VARY = "GRPO learns from differences within a group. Make the reward depend on the completion, or use easier prompts."
FLAT = Cause("the reward was constant within every group", _VARY)
PER_PROMPT = Cause("the reward differed between prompts but was constant within every group", _VARY)
ROUND_OFF = Cause("the rewards of a group differed only by rounding error, which the optimizer scales up", _VARY)
TRUNCATED = Cause(
    "every completion was truncated and masked out of the loss",
    "Raise max_completion_length, check the end-of-sequence token, or turn mask_truncated_completions off.",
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


@dataclass
class Signal:
    """Steps by kind. Where an entry covers several steps the counts are estimates.

    `plausible` steps show nothing wrong, and no gradient either; weights that moved confirm them.
    `doubt` says why even that would not be enough.
    """

    effective: int = 0
    plausible: int = 0
    causes: Counter[Cause] = field(default_factory=Counter)
    doubt: str | None = None

    @property
    def steps(self) -> int:
        return self.effective + self.plausible + self.causes.total()


def read_signal(log: Log) -> Signal:
    signal = Signal()
    entries, rewarded = log.entries, log.has_rewards
    if not entries and log.summary and log.steps and (cause := _reward_cause(log.summary)):
        signal.causes[cause] = log.steps
    rate_seen = any(entry.learning_rate for entry in entries)
    gradient_seen = any(entry.grad_norm for entry in entries)
    # Some DeepSpeed versions log a norm of 0 throughout a run that learns.
    only_zeros = not gradient_seen and any(entry.grad_norm == 0 for entry in entries)
    blind = only_zeros and not rewarded and _loss_fell(entries, by=0.3)
    by_chance = rewarded and (gradient_seen or _chance_of_missing_signal(entries) > 1e-3)
    rollout = None
    for entry in entries:
        # A rollout's rewards are logged once, however many steps train on it.
        rollout = entry if entry.has_rewards else rollout
        sampled = entry.span > 1
        cause = _reward_cause(rollout) if rollout else None
        cause = cause or _rate_cause(entry, log, rate_seen) or _gradient_cause(entry, rollout, blind)
        if cause is NO_GRADIENT and sampled and by_chance and entry.flat_groups != 0:
            good = _steps_with_spread(entry, groups=1)
            signal.effective += good
            signal.causes[FLAT] += entry.span - good
        elif cause:
            signal.causes[cause] += entry.span
        elif entry.grad_norm is None or blind or (entry.learning_rate == 0 and not rate_seen):
            signal.plausible += entry.span
        else:
            # A KL term gives every step a gradient, so the last step's says nothing about the others.
            good = _steps_with_spread(entry, groups=2) if sampled and entry.kl else entry.span
            signal.effective += good
            signal.causes[FLAT] += entry.span - good
    if signal.causes[PER_PROMPT]:
        signal.causes[PER_PROMPT] += signal.causes.pop(FLAT, 0)
    signal.causes = +signal.causes
    if signal.plausible and not blind and not rewarded and _loss_fell(entries, by=0.1):
        signal.effective, signal.plausible = signal.effective + signal.plausible, 0
    if signal.effective and rewarded:
        _weigh_round_off(entries, signal)
    return signal


def _reward_cause(entry: Entry) -> Cause | None:
    spread, size = entry.reward_std, abs(entry.reward or 0.0)
    if spread is not None and math.isnan(spread) and (entry.reward is None or math.isnan(size)):
        return NO_REWARD
    within_rounding = spread is not None and spread <= _ROUNDING * max(size, 0.1)
    if not within_rounding and (entry.flat_groups or 0) < 1 - 1e-9:
        return None
    if entry.tool_failures == 1:
        return TOOLS_FAILED
    if not within_rounding:
        return PER_PROMPT if spread else FLAT
    return ROUND_OFF if spread and entry.flat_groups != 1 else FLAT


def _reward_size(entry: Entry) -> float:
    """About the largest reward of the batch."""
    return abs(entry.reward or 0) + 2 * (entry.reward_std or 0)


def _rate_cause(entry: Entry, log: Log, rate_seen: bool) -> Cause | None:
    if entry.learning_rate != 0:
        return None
    # Older trainers log the next step's rate, which is 0 at the end of a schedule.
    at_end = entry.step > 1 and entry.step == log.planned and (rate_seen or len(log.entries) == 1)
    return None if at_end or (entry.span > 1 and rate_seen) else NO_RATE


def _gradient_cause(entry: Entry, rollout: Entry | None, blind: bool) -> Cause | None:
    norm = entry.grad_norm
    if not math.isfinite((entry.loss or 0.0) if norm is None else norm):
        return NOT_FINITE
    if rollout is None:
        if entry.loss == 0 and not norm:
            return NO_TOKENS
        return NO_GRADIENT if norm == 0 and not blind else None
    # Where advantages are not scaled by group, rounding error reaches the gradient as it is.
    if norm is None or norm > _ROUNDING * min(100.0, max(1.0, _reward_size(rollout))):
        return None
    if norm:
        return ROUND_OFF
    if rollout.truncated == 1 and not entry.loss and not entry.entropy:
        return TRUNCATED
    # Advantages scaled by the whole batch hide flat groups from the log. A frozen model would still have a loss.
    return PER_PROMPT if entry.loss == 0 and rollout.flat_groups == 0 else NO_GRADIENT


def _steps_with_spread(entry: Entry, groups: int) -> int:
    """How many of the entry's steps had a group with spread, if each step had this many groups."""
    share = 0.5 if entry.flat_groups is None else 1 - entry.flat_groups
    return max(1, round(entry.span * min(1.0, groups * share)))


def _chance_of_missing_signal(entries: list[Entry]) -> float:
    """The chance that every logged step had flat groups only, though others between them had not."""
    return math.prod(0.9 if entry.flat_groups is None else entry.flat_groups for entry in entries)


def _loss_fell(entries: list[Entry], by: float) -> bool:
    losses = finite(entry.loss or None for entry in entries)
    return bool(losses) and fall(losses) > by * abs(losses[0])


def _weigh_round_off(entries: list[Entry], signal: Signal) -> None:
    """Recognise a reward that depends on the prompt alone, with values whose group mean does not come out exactly.

    The logged spread is then real, since it is taken over the batch, and the groups do not count as flat. What shows is
    an advantage of about 1e-4 in place of 1: a loss of that size, never 0, with a gradient to match, at every step.
    """
    spread = [e for e in entries if e.flat_groups is not None and e.grad_norm and not _reward_cause(e)]
    size = min(4.0, max(finite(map(_reward_size, spread)), default=0))
    ceiling, with_kl = _ROUNDING_ADVANTAGE * size, any(entry.kl for entry in spread)
    losses, norms = finite(entry.loss for entry in spread), finite(entry.grad_norm for entry in spread)
    if not losses or not norms or max(map(abs, losses)) > ceiling or max(norms) > (8 if with_kl else 2) * ceiling:
        return
    # A KL term makes a small loss too, but never a negative one. Healthy advantages may also cancel to exactly 0.
    loss = -min(losses) if with_kl else median([abs(loss) for loss in losses])
    if loss < 10 * _ROUNDING * size or _reward_rose(spread):
        return
    if len(spread) >= 2 and not with_kl and median(norms) <= 5 * loss:
        signal.causes[ROUND_OFF] += signal.effective
        signal.effective = 0
    else:
        signal.doubt = "The loss and the gradient are no larger than rounding error in equal rewards would make them."


def _reward_rose(entries: list[Entry]) -> bool:
    return len(entries) >= 20 and fall(finite(-(entry.reward or 0) for entry in entries)) > 0
