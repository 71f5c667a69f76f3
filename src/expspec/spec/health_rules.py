"""The ids of the health rules, which `expect.fail_on` and `expect.accept` name. `verify/health` has the rules."""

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
