"""`grpo.overlong` and `grpo.dynamic_sampling`."""

from collections.abc import Mapping
from typing import Any

import trl.rewards

from expspec.features.dapo.runtime.dynamic_sampling import with_dynamic_sampling
from expspec.record.events import Resampling
from expspec.runtime.job import Build, Declared, Feature
from expspec.runtime.setup.rewards import bound


class OverlongPenalty(Feature):
    """After the rewards, which it adds to."""

    order = 32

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

    def observe(self, trainer: Any) -> Mapping[str, Any]:
        """The live function is asked about every length."""
        lengths = range(1, trainer.max_completion_length + 1)
        penalties = trainer.reward_funcs[self.column](completion_ids=[range(length) for length in lengths])
        weight, asked = float(trainer.reward_weights[self.column]), self.section.weight
        return {
            "grpo.overlong": penalties[-1] == -1,
            "grpo.overlong.buffer_tokens": sum(penalty < 0 for penalty in penalties),
            "grpo.overlong.weight": asked if abs(weight - asked) <= 1e-6 * asked else weight,  # held in fp32
        }


class DynamicSampling(Feature):
    """After the teachers, so that they score only the groups that are kept."""

    order = 46

    def applies(self) -> bool:
        return self.spec.grpo is not None and self.spec.grpo.dynamic_sampling is not None

    def configure(self, build: Build) -> None:
        build.trainer_class = with_dynamic_sampling(build.trainer_class)

    def attach(self, trainer: Any) -> None:
        grpo = self.spec.grpo
        assert grpo is not None and grpo.dynamic_sampling is not None

        def on_filled(**counts: Any) -> None:
            self.job.journal.write(Resampling(**counts))
            trainer._metrics["train"]["expspec/retries"].append(counts["retries"])
            trainer._metrics["train"]["expspec/sampled_reward"].append(counts["reward"])

        trainer.max_retries, trainer.on_filled = grpo.dynamic_sampling.max_retries, on_filled
        # As in DAPO, the overlong penalty does not count: a group that differs only in length is replaced.
        trainer.judged_by = list(range(len(grpo.rewards)))

    def observe(self, trainer: Any) -> Mapping[str, Any]:
        """The record also has each rollout's retries, and `verify` holds those to the bound."""
        return {
            "grpo.dynamic_sampling": hasattr(trainer, "_fill"),
            "grpo.dynamic_sampling.max_retries": Declared(trainer.max_retries),
        }
