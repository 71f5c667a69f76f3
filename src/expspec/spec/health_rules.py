"""The ids of the health rules, which `expect.fail_on` and `expect.accept` name. `verify/health` has the rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

HealthRule = Literal[
    "reward-fires",
    "reward-gives-scores",
    "reward-keeps-firing",
    "reward-finite",
    "reward-holds",
    "entropy-holds",
    "entropy-bounded",
    "kl-bounded",
    "completions-finish",
    "completions-differ",
    "answers-depend-on-prompt",
    "groups-have-signal",
    "updates-continue",
    "sampler-keeps-up",
    "importance-weights-near-one",
    "loss-stable",
    "loss-below-chance",
    "loss-above-zero",
    "held-out-loss-stable",
    "margins-grow",
    "gradients-finite",
    "learning-rate-continues",
    "update-large-enough",
    "trainable-tensors-move",
    "frozen-weights-unchanged",
    "checkpoints-differ",
    "enough-steps-effective",
    "log-shows-steady-signal",
]
HEALTH_RULES: tuple[str, ...] = get_args(HealthRule)
REWARD_RULES = ("reward-fires", "reward-gives-scores", "reward-keeps-firing", "reward-finite")
"""The rules that are applied to each reward function."""

# `audit` reports this rule of `verify` under another id.
_SAME_RULE = {"log-shows-steady-signal": "enough-steps-effective", "enough-steps-effective": "log-shows-steady-signal"}


@dataclass(frozen=True)
class HealthPolicy:
    """`expect.fail_on` and `expect.accept`. `audit` reads them from a record, without importing the spec's models."""

    fail_on: tuple[str, ...] = ()
    accept: Mapping[str, str] = field(default_factory=dict)

    def fails_on(self, rule: str) -> bool:
        return rule in self.fail_on or _SAME_RULE.get(rule) in self.fail_on

    def reason_for(self, rule: str, reward: str | None) -> str | None:
        """Why a warning is accepted, or None if it is not."""
        keys = (f"{rule}/{reward}" if reward else None, rule, _SAME_RULE.get(rule))
        return next((self.accept[key] for key in keys if key in self.accept), None)
