"""Reward functions: the user's, imported from the verified copy, TRL's built-in ones, and reward models."""

import asyncio
import contextlib
import gc
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import trl.rewards

from expspec.core.errors import ExpspecError
from expspec.core.secrets import redact_error, redact_text
from expspec.core.text import pluralize
from expspec.plan.rules.rewards import FROM_TRAINER
from expspec.runtime.compat.types import GrpoTrainer
from expspec.runtime.failures import UserCodeError
from expspec.runtime.job import Build, Declared, Feature
from expspec.runtime.setup.reward_model import RewardModel
from expspec.runtime.setup.reward_state import with_own_state
from expspec.sources.datasets import training_fields
from expspec.spec import trl_keys
from expspec.spec.grpo import Reward


def bound(
    target: Any, args: Mapping[str, Any], name: str, *, as_text: bool = False, field: str | None = None
) -> Callable[..., Any]:
    """Bind a reward to its `args`. Errors name the reward if it raises, or does not return a list of scores.

    A class, or a function that does not accept TRL's keywords, is a factory and is called with `args`. With `as_text`
    the reward gets plain strings, for rows that became conversations only through the system prompt.
    """
    parameters = inspect.signature(target).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if inspect.isclass(target) or not (open_ended or FROM_TRAINER.intersection(parameters)):
        with blamed(name, field):
            target, args = target(**args), {}
        if not callable(target):
            message = f"`{name}` was called with its `args` to make the reward, and returned {_described(target)}."
            raise UserCodeError(message, "Return a function, or give it the parameters `completions, **kwargs`.", field)

    def arguments(given: dict[str, Any]) -> dict[str, Any]:
        texts = {key: [chat[-1]["content"] for chat in given[key]] for key in ("prompts", "completions") if as_text}
        return given | texts | dict(args)

    def call(**given: Any) -> Any:
        with blamed(name, field):
            return _checked(target(**arguments(given)), len(given["completion_ids"]), name, field)

    async def call_async(**given: Any) -> Any:
        with blamed(name, field):
            return _checked(await target(**arguments(given)), len(given["completion_ids"]), name, field)

    is_async = inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(type(target).__call__)
    reward = call_async if is_async else call
    reward.__name__ = name
    return reward


@contextlib.contextmanager
def blamed(name: str, field: str | None) -> Iterator[None]:
    """Report an exception inside the block as raised by the user's function `name`."""
    try:
        yield
    except (ExpspecError, UserCodeError):
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"`{name}` raised {redact_error(error)}", field=field) from error


def _checked(scores: Any, completions: int, name: str, field: str | None) -> Any:
    """Return the scores if each is a number or None, and raise otherwise. A held-out scorer may also return text."""
    fix = "Return a list with one number, or None, for each completion."
    is_scorer = field == "eval.scorer"
    if inspect.iscoroutine(scores) and is_scorer:
        scores = asyncio.run(scores)
    if inspect.iscoroutine(scores):
        scores.close()
        raise UserCodeError(
            f"`{name}` returned a coroutine.", "Declare it with `async def`, and await the result.", field
        )
    if isinstance(scores, Iterator):
        scores = list(scores)
    if (
        isinstance(scores, str | bytes | Mapping | set)
        or not hasattr(scores, "__len__")
        or getattr(scores, "ndim", 1) == 0
    ):
        raise UserCodeError(f"`{name}` returned {_described(scores)} for {completions} completions.", fix, field)
    if len(scores) != completions:
        raise UserCodeError(
            f"`{name}` returned {pluralize(len(scores), 'score')} for {completions} completions.", fix, field
        )
    for index, score in enumerate(scores):
        is_number = hasattr(score, "__float__") and math.prod(getattr(score, "shape", ())) == 1
        if not (score is None or is_number or (is_scorer and isinstance(score, str))):
            raise UserCodeError(
                f"`{name}` returned {_described(score)} as the score of completion {index}.", fix, field
            )
    return scores


def observed_weight(trainer: GrpoTrainer, column: int, asked: float) -> float:
    """A reward's live weight. The trainer stores it in fp32, so within rounding it counts as the one asked for."""
    weight = float(trainer.reward_weights[column])
    return asked if math.isclose(weight, asked, rel_tol=1e-6) else weight


def _wraps(live: Any, reward: Callable[..., Any], depth: int = 6) -> bool:
    """Whether `live` is the reward or holds it, as a subclass's closure, partial or logging object does."""
    if live is reward or depth == 0:
        return live is reward
    if inspect.isfunction(live):
        parts = [*(live.__closure__ or ()), live.__defaults__, live.__kwdefaults__]
    elif isinstance(live, type | ModuleType | trl.GRPOTrainer):  # these reach everything
        return False
    else:
        parts = gc.get_referents(live)
    return any(_wraps(part, reward, depth - 1) for part in parts)


def _described(value: Any) -> str:
    return "None" if value is None else f"the {type(value).__name__} {redact_text(repr(value)[:2000])[:60]}"


class Rewards(Feature[GrpoTrainer]):
    def applies(self) -> bool:
        return self.spec.grpo is not None

    def configure(self, build: Build) -> None:
        assert self.spec.grpo is not None
        self.functions: list[Callable[..., Any]] = []
        names = [reward.name for reward in self.spec.grpo.rewards]
        for index, reward in enumerate(self.spec.grpo.rewards):
            name = names[index] + (f"_{index}" if names.count(names[index]) > 1 else "")
            self.functions.append(self._function(reward, name, f"grpo.rewards.{index}"))
        build.keywords["reward_funcs"] = list(self.functions)

    def _function(self, reward: Reward, name: str, field: str) -> Callable[..., Any]:
        """The reward as TRL calls it. A second call, for held-out scoring, loads nothing again."""
        built = self.job.reward_objects
        if reward.builtin:
            types = trl_keys.table()["rewards"][reward.builtin]["args"]
            args = {key: trl_keys.typed(types[key], value) for key, value in reward.args.items()}
            return bound(getattr(trl.rewards, reward.builtin), args, name, field=field)
        if reward.model:
            if field not in built:
                built[field] = RewardModel(self.job, f"{field}.model")
            return bound(built[field], {}, name, field=field)
        target, as_text = self.job.function(field), self._rows_are_text()
        if not inspect.isclass(target):
            return bound(target, reward.args, name, as_text=as_text, field=field)
        instance = with_own_state(built[field]) if field in built else None
        if instance is None:
            with blamed(name, field):
                instance = target(**reward.args)
            built.setdefault(field, instance)
        return bound(lambda: instance, {}, name, as_text=as_text, field=field)

    def attach(self, trainer: GrpoTrainer) -> None:
        for built in self.job.reward_objects.values():
            if isinstance(built, RewardModel):
                built.model.to(trainer.accelerator.device)

    def observe(self, trainer: GrpoTrainer) -> Mapping[str, Any]:
        assert self.spec.grpo is not None
        observed: dict[str, Any] = {"grpo.max_tool_rounds": None}  # the feature that passes tools has its value
        for index, reward in enumerate(self.spec.grpo.rewards):
            field = f"grpo.rewards.{index}"
            if not _wraps(trainer.reward_funcs[index], self.functions[index]):
                observed[field] = "another function"
            observed[f"{field}.args"] = Declared(reward.args)
            observed[f"{field}.weight"] = observed_weight(trainer, index, reward.weight)
        return observed

    def _rows_are_text(self) -> bool:
        if self.spec.prompt is None or (self.spec.grpo and self.spec.grpo.tools):  # text would lose the tool calls
            return False
        return isinstance(self.job.pinned.first_row(training_fields(self.spec)[0]).get("prompt"), str)
