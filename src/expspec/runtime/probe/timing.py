"""Measuring the time that each reward function takes."""

import contextlib
import functools
import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from expspec.runtime.compat.types import GrpoTrainer


class RewardTimer:
    """Wraps the trainer's reward functions. Async rewards run at the same time, so their times overlap."""

    def __init__(self, trainer: GrpoTrainer) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        for index, (name, reward) in enumerate(zip(trainer.reward_func_names, trainer.reward_funcs, strict=True)):
            # An environment's rewards are only looked up, and the trainer finds their columns by these functions.
            is_looked_up = getattr(reward, "__module__", "").startswith("expspec.features.")
            if not (is_looked_up or isinstance(reward, torch.nn.Module)):
                trainer.reward_funcs[index] = self._timed(name, reward)

    def take(self) -> dict[str, float]:
        """The seconds of each reward since the last call."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds

    def _timed(self, name: str, reward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            with self._timing(name):
                return reward(*arguments, **keywords)

        async def call_async(*arguments: Any, **keywords: Any) -> Any:
            with self._timing(name):
                return await reward(*arguments, **keywords)

        is_async = inspect.iscoroutinefunction(reward) or inspect.iscoroutinefunction(type(reward).__call__)
        return functools.wraps(reward)(call_async if is_async else call)

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] += time.perf_counter() - start
