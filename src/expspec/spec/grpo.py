"""The `grpo` section."""

import math
from typing import ClassVar, Literal, Self

from expspec.spec.base import Count, Many, MethodSection, Natural, NonNegative, Positive, Share, setting
from expspec.spec.environment import Environment, Shaping
from expspec.spec.pins import FunctionOrBuiltin
from expspec.spec.teachers import DynamicSampling, Overlong, Routing, Teacher, TeacherName

PROMPTS_PER_ROLLOUT = 4


class Reward(FunctionOrBuiltin):
    """A reward function with TRL's signature, or one of TRL's own."""

    builtin: str | None = setting(
        None, doc="The name of a reward in `trl.rewards`, in place of `function`; `args` configures it.", pin=True
    )
    weight: float = setting(1.0, doc="The reward's weight in the sum.", trl="reward_weights")


class Grpo(MethodSection):
    """Group relative policy optimisation."""

    needs: ClassVar[str] = "`group_size` and `rewards`"

    group_size: Count = setting(doc="Completions sampled for each prompt.", trl="num_generations")
    prompts_per_rollout: Count | None = setting(
        None,
        doc="Prompts sampled at once. Default: the fewest that fill whole batches, or 4 without `train.batch_size`.",
        trl=("generation_batch_size", "steps_per_generation"),
    )
    max_completion_tokens: Count = setting(128, doc="The longest completion.", trl="max_completion_length")
    rewards: Many[Reward] = setting((), doc="The rewards, which are summed by weight.", trl="reward_funcs")
    environment: Environment | None = setting(
        None, doc="Play episodes of several turns, each turn one completion.", trl="environment_factory"
    )
    shaping: Shaping | None = setting(None, doc="Reward the progress that the environment's potential measures.")
    teachers: dict[TeacherName, Teacher] = setting(
        {}, doc="Models to distil from, on the student's own completions, by name.", trl="teacher_model_name_or_path"
    )
    routing: Routing | None = setting(None, doc="Which teacher scores which row. A lone teacher needs none.")
    overlong: Overlong | None = setting(None, doc="Penalise completions that come near the length limit.")
    dynamic_sampling: DynamicSampling | None = setting(None, doc="Replace groups whose rewards are all equal.")
    kl_beta: NonNegative = setting(0.0, doc="Weight of the KL penalty against the starting model.", trl="beta")
    temperature: Positive = setting(1.0, doc="The sampling temperature.", trl="temperature")
    top_p: Share = setting(1.0, doc="Sample from the likeliest tokens that add up to this.", trl="top_p", gt=0)
    top_k: Natural = setting(0, doc="Sample from this many of the likeliest tokens; 0 means all.", trl="top_k")
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"] = setting(
        "dapo", doc="TRL's loss. `dapo` averages over all tokens of a batch, `grpo` over sequences.", trl="loss_type"
    )
    clip_low: NonNegative = setting(0.2, doc="The probability ratio is clipped at 1 minus this.", trl="epsilon")
    clip_high: NonNegative | None = setting(
        None, doc="The ratio is clipped at 1 plus this. Default: `clip_low`, or 5 for `cispo`.", trl="epsilon_high"
    )
    iterations: Count = setting(1, doc="Passes of training over each rollout.", trl="num_iterations")
    scale_rewards: Literal["group", "batch", "none"] = setting(
        "group", doc="Whose standard deviation divides the advantages.", trl="scale_rewards"
    )
    mask_truncated: bool = setting(
        False, doc="Leave completions that hit the length limit out of the loss.", trl="mask_truncated_completions"
    )

    def with_defaults(self, batch_size: int | None) -> tuple[Self, int]:
        fewest = math.lcm(batch_size, self.group_size) // self.group_size if batch_size else PROMPTS_PER_ROLLOUT
        prompts = self.prompts_per_rollout or fewest
        usual_clip = 5.0 if self.loss_type == "cispo" else self.clip_low
        clip_high = usual_clip if self.clip_high is None else self.clip_high
        section = self.model_copy(update={"prompts_per_rollout": prompts, "clip_high": clip_high})
        return section, batch_size or prompts * self.group_size
