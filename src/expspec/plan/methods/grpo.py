"""Group relative policy optimization."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.methods.base import CONTEXT_HOLDS, Method, Scorer
from expspec.sources.data import DataFacts
from expspec.spec.environment import Environment
from expspec.spec.grpo import Reward
from expspec.spec.model import Spec

if TYPE_CHECKING:
    from expspec.plan.batch import Batch

GROUP_HAS_TWO = Rule(
    "group-has-two",
    reason="GRPO compares the completions of one prompt. In a group of one, the advantage is always 0.",
    fix="Set `grpo.group_size` to 2 or more; 8 is usual.",
)
SAMPLING_VARIES = Rule(
    "sampling-varies",
    reason="With greedy decoding all completions of a group have the same text and reward, so every advantage is 0.",
    fix="Turn sampling on, with a `top_k` of 0 or above 1.",
)


class GrpoMethod(Method):
    config_class = "GRPOConfig"
    trainer_class = "GRPOTrainer"
    samples_rollouts = True
    required_columns = "a `prompt`"
    assumed_input_tokens = 512

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        assert spec.grpo is not None, "the loader requires it"
        self.grpo = spec.grpo

    def arguments(self, batch: "Batch") -> dict[str, Any]:
        grpo = self.grpo
        return {
            "num_generations": grpo.group_size,
            "generation_batch_size": batch.rollout,
            "max_completion_length": grpo.max_completion_tokens,
            "reward_weights": [reward.weight for reward in grpo.rewards],
            "beta": grpo.kl_beta,
            "temperature": grpo.temperature,
            "top_p": grpo.top_p,
            "top_k": grpo.top_k,
            "loss_type": grpo.loss_type,
            "epsilon": grpo.clip_low,
            "epsilon_high": grpo.clip_high,
            "num_iterations": grpo.iterations,
            "scale_rewards": grpo.scale_rewards,
            "mask_truncated_completions": grpo.mask_truncated,
        }

    @property
    def sequences_per_prompt(self) -> int:
        return self.grpo.group_size

    @property
    def prompts_per_rollout(self) -> int:
        return self.grpo.prompts_per_rollout or 1

    @property
    def iterations(self) -> int:
        return self.grpo.iterations

    def steps_per_epoch(self, batch: "Batch", rows: int) -> int:
        # TRL drops the last prompts if they do not fill a rollout.
        return rows // self.prompts_per_rollout * self.steps_per_rollout(batch)

    def row_format(self, columns: tuple[str, ...]) -> str | None:
        if self.environment:
            return "task"
        return "prompt" if "prompt" in columns else None

    @property
    def default_scorer(self) -> Scorer:
        return "environment" if self.environment else "reward"

    @property
    def rewards(self) -> tuple[Reward, ...]:
        return self.grpo.rewards

    @property
    def environment(self) -> Environment | None:
        return self.grpo.environment

    @property
    def length_limit(self) -> tuple[str, int]:
        return "grpo.max_completion_tokens", self.grpo.max_completion_tokens

    def longest_input(self, data: DataFacts) -> int:
        return data.longest_prompt

    @property
    def max_completion_tokens(self) -> int:
        return self.grpo.max_completion_tokens

    @property
    def loads_reference_model(self) -> bool:
        # With LoRA, TRL gets the reference by disabling the adapter.
        return self.grpo.kl_beta > 0 and self.spec.lora is None

    def check_context_length(
        self, tokens: int | None, context_length: int, limit: str, is_counted: bool = False
    ) -> Finding | None:
        field, completion = self.length_limit
        if completion >= context_length:
            message = f"A completion of {completion:,} tokens leaves no room for a prompt in {limit}."
            return CONTEXT_HOLDS.fail(message, field=field, expected=context_length, observed=completion)
        if tokens and tokens + completion > context_length:
            about = "" if is_counted else "about "
            message = (
                f"The longest prompt, of {about}{tokens:,} tokens, and a completion of {completion:,} exceed {limit}."
            )
            return CONTEXT_HOLDS.warn(message, field=field, expected=context_length, observed=tokens + completion)
        return None

    def check_training_signal(self) -> Iterator[Finding]:
        if self.grpo.group_size == 1:
            yield GROUP_HAS_TWO.fail("A group of 1 has nothing to compare with.", field="grpo.group_size", observed=1)
        if self.grpo.top_k == 1:
            yield SAMPLING_VARIES.fail("With `top_k: 1` all completions of a prompt are equal.", field="grpo.top_k")
        if (self.spec.trl.get("generation_kwargs") or {}).get("do_sample") is False:
            message = "With `do_sample: false` all completions of a prompt are equal."
            yield SAMPLING_VARIES.fail(message, field="trl.generation_kwargs.do_sample")
