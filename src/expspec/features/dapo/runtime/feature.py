"""`grpo.overlong` and `grpo.dynamic_sampling`."""

import math
from collections.abc import Mapping
from typing import Any

import trl.rewards

from expspec.features.dapo.runtime.dynamic_sampling import DynamicSamplingMixin
from expspec.record.events import Resampling
from expspec.runtime.compat.trainer import add_metric
from expspec.runtime.compat.types import (
    GrpoTrainer,
)
from expspec.runtime.job import Build, Declared, Feature
from expspec.runtime.setup.rewards import bound, observed_weight


class OverlongPenalty(Feature[GrpoTrainer]):
    """Adds DAPO's soft length penalty as one more reward."""

    def applies(self) -> bool:
        return self.spec.grpo is not None and self.spec.grpo.overlong is not None

    def configure(self, build: Build) -> None:
        grpo = self.spec.grpo
        assert grpo is not None and grpo.overlong is not None
        self.section, self.column = grpo.overlong, len(build.keywords["reward_funcs"])
        lengths = {"max_completion_len": grpo.max_completion_tokens, "soft_punish_cache": self.section.buffer_tokens}
        name = "overlong_penalty"
        build.keywords["reward_funcs"].append(bound(trl.rewards.get_soft_overlong_punishment, lengths, name))
        build.arguments["reward_weights"] = [*build.arguments["reward_weights"], self.section.weight]

    def observe(self, trainer: GrpoTrainer) -> Mapping[str, Any]:
        """Calls the live function with every length."""
        lengths = range(1, trainer.max_completion_length + 1)
        penalties = trainer.reward_funcs[self.column](completion_ids=[range(length) for length in lengths])
        return {
            "grpo.overlong": penalties[-1] == -1,
            "grpo.overlong.buffer_tokens": sum(penalty < 0 for penalty in penalties),
            "grpo.overlong.weight": observed_weight(trainer, self.column, self.section.weight),
        }


class DynamicSampling(Feature[DynamicSamplingMixin]):
    """Replaces groups whose rewards are all equal with groups for other prompts."""

    needs = ("generation",)

    def applies(self) -> bool:
        return self.spec.grpo is not None and self.spec.grpo.dynamic_sampling is not None

    def configure(self, build: Build) -> None:
        build.mixins.append(DynamicSamplingMixin)

    def attach(self, trainer: DynamicSamplingMixin) -> None:
        grpo = self.spec.grpo
        assert grpo is not None and grpo.dynamic_sampling is not None

        def record(event: Resampling) -> None:
            self.job.writer.write(event)
            add_metric(trainer, "retries", event.retries)
            add_metric(trainer, "sampled_reward", math.nan if event.reward is None else float(event.reward))

        trainer.max_retries, trainer.on_resampling = grpo.dynamic_sampling.max_retries, record
        # As in DAPO, the overlong penalty does not count: a group that differs only in length is replaced.
        trainer.reward_columns = list(range(len(grpo.rewards)))

    def observe(self, trainer: DynamicSamplingMixin) -> Mapping[str, Any]:
        """The record also has each rollout's retries, which `verify` compares with the limit."""
        return {
            "grpo.dynamic_sampling": isinstance(trainer, DynamicSamplingMixin),
            "grpo.dynamic_sampling.max_retries": Declared(trainer.max_retries),
        }
