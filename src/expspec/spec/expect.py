"""The `expect` section."""

from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from expspec.core.health_policy import HealthPolicy
from expspec.core.text import closest, join_words
from expspec.spec.base import Count, Many, Positive, Section, Share, setting
from expspec.spec.health_rules import HEALTH_RULES, REWARD_RULES, HealthRule


def _reasons(accept: dict[str, str]) -> dict[str, str]:
    """Check that each key is `RULE` or `RULE/REWARD`, and put each reason on one line."""
    for key, reason in accept.items():
        rule, slash, reward = key.partition("/")
        if rule not in HEALTH_RULES:
            match = closest(rule, HEALTH_RULES)
            hint = f"the closest is `{match}`" if match else f"they are {join_words(HEALTH_RULES, 'and', 99)}"
            raise ValueError(f"must name health rules, and `{rule}` is not one; {hint}")
        if slash and not (reward and rule in REWARD_RULES):
            raise ValueError(f"can name a reward, as RULE/REWARD, only for {join_words(REWARD_RULES, 'and')}")
        if not reason.strip():
            raise ValueError(f"must give a reason for `{key}`")
    return {str(key): " ".join(reason.split()) for key, reason in accept.items()}


class Expect(Section):
    """Pass conditions and early stopping. An update is effective if it was applied and had a learning signal."""

    min_updates: Count = setting(1, doc="The run fails with fewer effective updates.")
    patience: Count = setting(
        20,
        doc="Stop early if none of the first this many steps is effective, or after this many non-finite steps in a "
        "row.",
    )
    max_stall: Count | None = setting(None, doc="Stop after this many steps in a row without an effective update.")
    max_step_seconds: Positive | None = setting(
        None,
        doc="Stop and fail if a step, evaluation or save takes longer. Default: only report where each rank is "
        "waiting.",
    )
    min_effective_share: Share | None = setting(
        None,
        doc="The run fails if a smaller fraction of its steps is effective. Less than half gives a warning, unless the "
        "reward shows that the run learnt.",
    )
    min_score: float | None = setting(None, doc="The run fails with a lower held-out score at its exported step.")
    max_score: float | None = setting(
        None, doc="The run fails with a higher held-out score at its exported step. Use it for a loss."
    )
    min_gain: float | None = setting(
        None, doc="The run fails if its held-out score improves by less than this from step 0."
    )
    gain_resolved: bool = setting(
        False, doc="The run fails unless the 95% confidence interval of the improvement is above 0."
    )
    fail_on: Many[HealthRule] = setting(
        (), doc="Health rules that stop the job and fail the run when they become true, instead of warning."
    )
    accept: Annotated[dict[str, str], AfterValidator(_reasons)] = setting(
        {},
        doc="Health rules that do not warn, each with the reason, which the verdict and the report show. "
        "`RULE/REWARD` accepts a rule for one reward function only.",
    )

    @model_validator(mode="after")
    def _fails_or_accepts(self) -> Self:
        if both := [rule for rule in self.fail_on if rule in self.accept]:
            raise ValueError(f"must not have `{both[0]}` in both `fail_on` and `accept`")
        return self

    @property
    def health_policy(self) -> HealthPolicy:
        return HealthPolicy(tuple(map(str, self.fail_on)), self.accept)
