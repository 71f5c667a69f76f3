"""Reward functions: the user's, from the checked copy, and TRL's own."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import trl.rewards

from expspec.plan.rules.rewards import FROM_TRAINER
from expspec.plan.steps import training_fields
from expspec.runtime.job import Build, Feature
from expspec.runtime.usercode import load_function
from expspec.sources.data import rows_of
from expspec.spec import trl_keys


def bound(target: Any, args: Mapping[str, Any], name: str, *, as_text: bool = False) -> Callable[..., Any]:
    """A reward with its `args` applied.

    A class, or a function that could not take TRL's keywords, is called with `args` to make the reward.
    `as_text` gives it plain strings where only the pinned system prompt made conversations of the rows.
    """
    parameters = inspect.signature(target).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if inspect.isclass(target) or not (open_ended or FROM_TRAINER.intersection(parameters)):
        target, args = target(**args), {}

    def call(**given: Any) -> Any:
        if as_text:
            given |= {key: [messages[-1]["content"] for messages in given[key]] for key in ("prompts", "completions")}
        return target(**(given | dict(args)))

    async def call_async(**given: Any) -> Any:
        return await call(**given)

    is_async = inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(type(target).__call__)
    reward = call_async if is_async else call
    reward.__name__ = name
    return reward


class Rewards(Feature):
    order = 30

    def applies(self) -> bool:
        return self.spec.grpo is not None

    def configure(self, build: Build) -> None:
        assert self.spec.grpo is not None
        self.functions: list[Callable[..., Any]] = []
        names = [reward.builtin or reward.symbol for reward in self.spec.grpo.rewards]
        for index, reward in enumerate(self.spec.grpo.rewards):
            name = names[index] + (f"_{index}" if names.count(names[index]) > 1 else "")
            if reward.builtin:
                types = trl_keys.table()["rewards"][reward.builtin]["args"]
                args = {key: trl_keys.typed(types[key], value) for key, value in reward.args.items()}
                self.functions.append(bound(getattr(trl.rewards, reward.builtin), args, name))
            else:
                target = load_function(self.job, f"grpo.rewards.{index}")
                self.functions.append(bound(target, reward.args, name, as_text=self._rows_are_text()))
        build.keywords["reward_funcs"] = list(self.functions)

    def observe(self, trainer: Any) -> Mapping[str, Any]:
        assert self.spec.grpo is not None
        observed: dict[str, Any] = {}
        for index, reward in enumerate(self.spec.grpo.rewards):
            field, weight = f"grpo.rewards.{index}", float(trainer.reward_weights[index])
            if trainer.reward_funcs[index] is not self.functions[index]:
                observed[field] = trainer.reward_func_names[index]
            observed[f"{field}.args"] = reward.args
            # The trainer holds its weights in fp32.
            observed[f"{field}.weight"] = reward.weight if abs(weight - reward.weight) <= 1e-6 * abs(weight) else weight
        return observed

    def _rows_are_text(self) -> bool:
        if self.spec.prompt is None:
            return False
        files = [Path(file) for file in self.job.inputs["files"][training_fields(self.spec)[0]]]
        return isinstance(next(rows_of(files, self.spec.data.train[0].columns))[2].get("prompt"), str)
