"""Creating and calling instances of the user's environment, and recording their exceptions as episode errors."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from expspec.core.secrets import redact_text
from expspec.features.agents.runtime.episode import Episode, Observation
from expspec.sources.rows import Row
from expspec.spec.environment import Environment

Factory = Callable[[], Any]


class ProtocolError(Exception):
    """The environment returned something that the protocol does not allow."""


def factory_of(target: Any, section: Environment, data: Mapping[str, list[Row]] | None = None) -> Factory:
    """Makes instances of the class with the section's `args`, its `prompt_profile`, and the rows of its `data`."""
    profile = {} if section.prompt_profile is None else {"prompt_profile": section.prompt_profile}
    return functools.partial(target, **section.args, **profile, **(data or {}))


def described(error: BaseException) -> str:
    """One line for the record, with the place in the environment that raised it."""
    text = " ".join(redact_text(str(error)[:20_000]).split())[:200]
    if isinstance(error, ProtocolError):
        return text
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in frames if Path(__file__).parent != Path(frame.filename).parent), None)
    place = f" ({Path(frame.filename).name}:{frame.lineno})" if frame else ""
    return f"{type(error).__name__}: {text}".removesuffix(": ") + place


def to_pixels(x: float, y: float, size: tuple[int, int] | None, top: int | None) -> tuple[int, int]:
    """Convert normalised coordinates to pixels: 0 is the first pixel and `top` the last.

    Points outside stay outside.
    """
    if top is None:
        return round(x), round(y)
    if size is None:
        raise ProtocolError("`to_pixels` was called before any observation had an image")
    return round(x * (size[0] - 1) / top), round(y * (size[1] - 1) / top)


class Environments:
    """A pool with one instance per running episode. Instances are reused; one that raised is closed and replaced.

    Any method may be a coroutine. Those of different instances then run concurrently.
    """

    def __init__(self, factory: Factory, section: Environment, *, sees_images: bool) -> None:
        self.factory, self.section, self.sees_images = factory, section, sees_images
        self.instances: dict[int, Any] = {}
        self._loop = asyncio.new_event_loop()

    def instance(self, slot: int) -> Any:
        if slot not in self.instances:
            self.instances[slot] = self.factory()
        return self.instances[slot]

    def check(self, episodes: Mapping[int, Episode]) -> None:
        """Try each task, with the environment's own `validate` if it has one, and else by a reset."""
        self.run(self._check, episodes)

    def reset(self, episodes: Mapping[int, Episode]) -> None:
        self.run(self._reset, episodes)

    def step(self, episodes: Mapping[int, Episode]) -> None:
        """Apply each episode's last action."""
        self.run(self._step, episodes)

    def run(self, act: Callable[[Any, Episode], Any], episodes: Mapping[int, Episode]) -> None:
        async def guarded(slot: int, episode: Episode) -> None:
            try:
                await act(self.instance(slot), episode)
            except Exception as error:
                episode.fail(described(error))
                await self._discard(slot)

        async def together() -> None:
            await asyncio.gather(*(guarded(slot, episode) for slot, episode in episodes.items()))

        if self._is_asynchronous():
            self._loop.run_until_complete(together())
            return
        # Outside any running loop, since browser drivers and other synchronous clients refuse to work inside one.
        for slot, episode in episodes.items():
            self._finish(guarded(slot, episode))

    def close(self) -> None:
        for slot in list(self.instances):
            if self._is_asynchronous():
                self._loop.run_until_complete(self._discard(slot))
            else:
                self._finish(self._discard(slot))

    def _is_asynchronous(self) -> bool:
        if not self.instances:
            with contextlib.suppress(Exception):  # the episode that needs this instance will raise the error again
                self.instance(0)
        kinds = {type(instance) for instance in self.instances.values()}
        return any(inspect.getmembers(kind, inspect.iscoroutinefunction) for kind in kinds)

    @staticmethod
    def _finish(coroutine: Any) -> None:
        with contextlib.suppress(StopIteration):
            coroutine.send(None)
            raise RuntimeError("An environment's method returned an awaitable; declare it with `async def`.")

    async def _discard(self, slot: int) -> None:
        instance = self.instances.pop(slot, None)
        if self.section.protocol == "steps" and hasattr(instance, "close"):  # TRL would treat `close` as a tool
            with contextlib.suppress(Exception):  # what broke the instance is already counted
                await result_of(instance.close())

    async def _check(self, environment: Any, episode: Episode) -> None:
        if self.section.protocol == "tools":
            environment.reset(**copy.deepcopy(episode.task))
        elif not hasattr(environment, "validate"):
            await self._reset(environment, episode)
        elif await result_of(environment.validate(copy.deepcopy(episode.task))) in (False, np.False_):
            episode.fail("`validate` returned False")

    async def _reset(self, environment: Any, episode: Episode) -> None:
        result = await result_of(environment.reset(seed=episode.seed, options=copy.deepcopy(episode.task)))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise ProtocolError("`reset` must return (observation, info)")
        episode.goal = str(result[1].get("goal") or "")
        await self._arrive(environment, episode, *result)

    async def _step(self, environment: Any, episode: Episode) -> None:
        def convert(x: float, y: float) -> tuple[int, int]:
            episode.points += 1
            sizes = (seen.images[-1].size for seen in reversed(episode.observations) if seen.images)
            return to_pixels(x, y, next(sizes, None), self.section.coordinates)

        named = "to_pixels" in inspect.signature(environment.step).parameters
        keywords = {"to_pixels": convert} if named or self.section.coordinates else {}
        result = await result_of(environment.step(episode.turns[-1].action, **keywords))
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
            raise ProtocolError("`step` must return (observation, reward, terminated, truncated, info)")
        observation, reward, terminated, truncated, info = result
        episode.rewards.append(finite(reward, "the reward"))
        await self._arrive(environment, episode, "" if observation is None else observation, info)
        if terminated or truncated:
            episode.ending = "terminated" if terminated else "truncated"
        elif len(episode.turns) >= self.section.max_steps:
            episode.ending = "max_steps"

    async def _arrive(self, environment: Any, episode: Episode, observation: Any, info: Mapping[str, Any]) -> None:
        seen = observation_of(observation)
        if seen.images and not self.sees_images:
            raise ProtocolError("the observation has an image, and the model reads only text")
        episode.observations.append(seen)
        episode.info = dict(info)
        episode.score_only |= bool(info.get("score_only"))
        if hasattr(environment, "potential"):
            episode.potentials.append(finite(await result_of(environment.potential()), "the potential"))


async def result_of(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def finite(value: Any, what: str) -> float:
    if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
        raise ProtocolError(f"{what} is {str(value)[:40]}, not a finite number")
    return float(value)


def observation_of(value: Any) -> Observation:
    """Text, an image, or a mapping with `text` and `image` or `images`."""
    if isinstance(value, str):
        return Observation(value)
    if not isinstance(value, Mapping):
        return Observation("", (_image(value),))
    if unknown := sorted(map(str, value.keys() - {"text", "image", "images"})):
        raise ProtocolError(f"an observation has `text`, `image` and `images`, and no `{unknown[0]}`")
    images: Sequence[Any] = [value.get("image"), *value.get("images", ())]
    text = value.get("text")
    return Observation("" if text is None else str(text), tuple(_image(one) for one in images if one is not None))


def _image(value: Any) -> Any:
    """Copy an image, since an environment may draw its next screen into the same buffer."""
    from PIL import Image

    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
        value = Image.fromarray(value)
    if not isinstance(value, Image.Image):
        raise ProtocolError(f"an observation is text, a PIL image or an array of bytes, not {type(value).__name__}")
    return value.convert("RGB")
