"""The `grpo` section."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from expspec.spec.base import Count, Many, MethodSection, Natural, NonNegative, Positive, Share, setting
from expspec.spec.dapo import DynamicSampling, Overlong
from expspec.spec.environment import Environment, Shaping
from expspec.spec.pins import Context, Function, FunctionOrBuiltin, ModelSource
from expspec.spec.teachers import Routing, Teacher, TeacherName

PROMPTS_PER_ROLLOUT = 4


class Reward(FunctionOrBuiltin):
    """A reward function with TRL's signature, one of TRL's own, or a reward model."""

    builtin: str | None = setting(
        None, doc="The name of a reward in `trl.rewards`, in place of `function`; `args` configures it.", pin=True
    )
    model: ModelSource | None = setting(
        None, doc="A reward model, in place of `function`: a sequence classifier with one label."
    )
    weight: float = setting(1.0, doc="The reward's weight in the sum.", trl="reward_weights")

    @model_validator(mode="after")
    def _named(self) -> Self:
        if sum(kind is not None for kind in (self.function, self.builtin, self.model)) != 1:
            raise ValueError("needs either `function: file.py:name` or `builtin: NAME` or `model`")
        return self

    @property
    def name(self) -> str:
        """The reward's name in metrics. It does not depend on where a model is stored."""
        return "reward_model" if self.model else self.builtin or self.symbol

    def identity(self, context: Context) -> dict[str, Any]:
        return {"model": self.model.identity(context)} if self.model else super().identity(context)


class Grpo(MethodSection):
    """Group relative policy optimization."""

    needs: ClassVar[str] = "`group_size` and `rewards`"

    group_size: Count = setting(
        doc="Completions sampled for each prompt: TRL's `num_generations`.", trl="num_generations"
    )
    prompts_per_rollout: Count | None = setting(
        None,
        doc="Prompts in each rollout (generation batch). Default: the fewest that fill whole batches, or 4 without "
        "`train.batch_size`.",
        trl=("generation_batch_size", "steps_per_generation"),
    )
    max_completion_tokens: Count = setting(
        128, doc="Completions are truncated at this many tokens.", trl="max_completion_length"
    )
    rewards: Many[Reward] = setting(
        (), doc="The reward functions. The reward is their weighted sum.", trl="reward_funcs"
    )
    tools: Many[Function] = setting(
        (), doc="Functions that the model may call. Each needs type hints and a Google-style docstring.", trl="tools"
    )
    max_tool_rounds: Count | None = setting(
        None,
        doc="The maximum number of rounds of calls to `tools`. Default: until the completion reaches its length limit.",
        trl="max_tool_calling_iterations",
    )
    environment: Environment | None = setting(
        None, doc="A multi-turn environment. Each turn of an episode is one completion.", trl="environment_factory"
    )
    shaping: Shaping | None = setting(None, doc="Potential-based reward shaping for the environment.")
    teachers: dict[TeacherName, Teacher] = setting(
        {}, doc="Teacher models for on-policy distillation, by name.", trl="teacher_model_name_or_path"
    )
    routing: Routing | None = setting(None, doc="Which teacher scores which row. Not needed with a single teacher.")
    overlong: Overlong | None = setting(None, doc="DAPO's overlong penalty, for completions close to the length limit.")
    dynamic_sampling: DynamicSampling | None = setting(
        None, doc="DAPO's dynamic sampling: replace groups whose rewards are all equal."
    )
    kl_beta: NonNegative = setting(
        0.0, doc="The KL penalty coefficient. The reference is the starting model.", trl="beta"
    )
    temperature: Positive = setting(1.0, doc="The sampling temperature.", trl="temperature")
    top_p: Share = setting(1.0, doc="The probability mass for nucleus sampling.", trl="top_p", gt=0)
    top_k: Natural = setting(0, doc="Sample from the k most likely tokens; 0 disables this.", trl="top_k")
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"] = setting(
        "dapo", doc="TRL's loss. `dapo` averages over all tokens of a batch, `grpo` over sequences.", trl="loss_type"
    )
    clip_low: NonNegative = setting(0.2, doc="The probability ratio is clipped at 1 minus this.", trl="epsilon")
    clip_high: NonNegative | None = setting(
        None, doc="The ratio is clipped at 1 plus this. Default: `clip_low`, or 5 for `cispo`.", trl="epsilon_high"
    )
    iterations: Count = setting(1, doc="How many times each rollout is trained on.", trl="num_iterations")
    scale_rewards: Literal["group", "batch", "none"] = setting(
        "group",
        doc="Divide advantages by the reward's standard deviation in the group, in the batch, or not at all.",
        trl="scale_rewards",
    )
    mask_truncated: bool = setting(
        False, doc="Exclude truncated completions from the loss.", trl="mask_truncated_completions"
    )

    def with_defaults(self, batch_size: int | None) -> tuple[Self, int]:
        fewest = math.lcm(batch_size, self.group_size) // self.group_size if batch_size else PROMPTS_PER_ROLLOUT
        prompts = self.prompts_per_rollout or fewest
        usual_clip = 5.0 if self.loss_type == "cispo" else self.clip_low
        clip_high = usual_clip if self.clip_high is None else self.clip_high
        section = self.model_copy(update={"prompts_per_rollout": prompts, "clip_high": clip_high})
        return section, batch_size or prompts * self.group_size
