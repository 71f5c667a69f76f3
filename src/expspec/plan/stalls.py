"""The rule on a run that stops updating. Early stopping and the health rules both report it."""

from expspec.core.rules import Rule

NO_STALL = Rule(
    "updates-continue",
    reason="Many steps in a row without an effective update waste compute, for example when a reward has saturated.",
    fix="Use harder data or a finer reward, train for fewer steps, or raise `expect.max_stall`.",
)
