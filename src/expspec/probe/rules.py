"""The rules of a probe."""

from expspec.core.rules import Rule

FINDS_SIGNAL = Rule(
    "probe-finds-signal",
    reason="GRPO learns from the differences within a group. If the starting model's groups have none, the run spends "
    "its time in the queue and on the GPUs without an update.",
    fix="Read the completions. Make the reward depend on them, give partial credit, use prompts that the model solves "
    "only sometimes, or start from a model that does.",
)
RESISTS_SHORTCUTS = Rule(
    "reward-resists-shortcuts",
    reason="If an empty, repeated or overlong answer beats real ones, the reward will rise while the model gets worse.",
    fix="Change the reward so that such an answer scores below a real attempt.",
)
SCORES_ANY_ANSWER = Rule(
    "reward-scores-any-answer",
    reason="Sooner or later a policy gives an empty or a truncated answer, and a reward that raises on it ends the "
    "run.",
    fix="Return a low score for such an answer.",
)
