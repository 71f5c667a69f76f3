"""Validation of the overlong penalty and of dynamic sampling."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.conflicts import MULTI_TURN, conflicts
from expspec.plan.context import ValidationContext, check
from expspec.plan.trl_release import GENERATION_HOOKS, require_trl

PENALTY_APPLIES = Rule(
    "overlong-penalty-applies",
    reason="The penalty is 0 up to `max_completion_tokens` minus `buffer_tokens`, and reaches −1 at the limit.",
    fix="Set `buffer_tokens` below `max_completion_tokens`; DAPO uses a fifth of it.",
)

RETRIES_FILL = Rule(
    "rollouts-filled",
    reason="Dynamic sampling replaces groups whose rewards are all equal, up to `max_retries` times per rollout.",
    fix="Raise `grpo.dynamic_sampling.max_retries`, or use prompts on which rewards differ more often.",
)


@check
def options_compose(context: ValidationContext) -> Iterator[Finding]:
    spec, grpo = context.spec, context.spec.grpo
    if grpo and grpo.overlong:
        repeated = any(reward.builtin == "get_soft_overlong_punishment" for reward in grpo.rewards)
        reasons = {
            MULTI_TURN: grpo.environment is not None,
            "`get_soft_overlong_punishment` in `grpo.rewards` is the same penalty": repeated,
        }
        yield from conflicts("grpo.overlong", reasons)
    if grpo and grpo.dynamic_sampling:
        yield from require_trl(spec, GENERATION_HOOKS, "grpo.dynamic_sampling")
        reasons = {
            MULTI_TURN: grpo.environment is not None,
            "`data.sampling` samples tasks from a prior, and replacing some would skew it": spec.data.sampling
            is not None,
        }
        yield from conflicts("grpo.dynamic_sampling", reasons)


@check
def penalty_applies(context: ValidationContext) -> Iterator[Finding]:
    if (grpo := context.spec.grpo) is None or grpo.overlong is None:
        return
    buffer, limit, field = grpo.overlong.buffer_tokens, grpo.max_completion_tokens, "grpo.overlong.buffer_tokens"
    if buffer > limit:
        message = f"A buffer of {buffer:,} tokens is longer than the longest completion, {limit:,}."
        yield PENALTY_APPLIES.fail(message, field=field, expected=limit, observed=buffer)


@check
def dynamic_sampling_has_reward(context: ValidationContext) -> Iterator[Finding]:
    grpo = context.spec.grpo
    if grpo and grpo.dynamic_sampling and not grpo.environment and not any(reward.weight for reward in grpo.rewards):
        message = "Dynamic sampling filters groups by their rewards, and no reward has a nonzero weight."
        yield RETRIES_FILL.fail(message, fix="Add a reward, or remove it.", field="grpo.dynamic_sampling")
