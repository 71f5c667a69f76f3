"""The state of an episode, and the conversation that the policy sees at each turn."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from expspec.sources.rows import Row

Message = dict[str, Any]


@dataclass(frozen=True)
class Observation:
    text: str = ""
    images: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Turn:
    """`conversation` and `prompt` are what the policy saw, as messages and as tokens; `completion` is its answer."""

    conversation: list[Message]
    prompt: list[int]
    completion: list[int]
    action: str
    logprobs: list[float] | None = None


@dataclass
class Episode:
    """An episode of T turns has T rewards, and T + 1 observations and potentials.

    `ending` is `terminated` or `truncated` by the environment, `max_steps`, `context` where the next prompt would
    not fit the model, or `error`. `points` counts the points that the environment converted to pixels.
    A `score_only` episode is rewarded like any other, and left out of the loss.
    """

    task: Row
    seed: int
    goal: str = ""
    observations: list[Observation] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    potentials: list[float] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    points: int = 0
    score_only: bool = False
    ending: str | None = None
    error: str | None = None

    @property
    def success(self) -> bool:
        """The environment's `success` flag, or else whether the episode terminated with a reward above 0."""
        if self.error:
            return False
        return bool(self.info.get("success", self.ending == "terminated" and self.rewards[-1] > 0))

    @property
    def trained(self) -> list[Turn]:
        """End the episode with an error. It is left out of training and scoring."""
        return [] if self.error else self.turns

    def fail(self, error: str) -> None:
        self.ending, self.error = "error", error

    def transcript(self) -> list[Message]:
        """The actions and the observations between them, as the completion that reward functions get."""
        messages: list[Message] = []
        for turn, seen in zip(self.turns, self.observations, strict=False):
            messages += [{"role": "user", "content": seen.text}, {"role": "assistant", "content": turn.action}]
        return messages[1:] or [{"role": "assistant", "content": ""}]


def opening_of(task: Row) -> list[Message]:
    """The task's own messages, ending with a user message. A task may have none."""
    prompt = task.get("prompt") or ""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    return messages if messages[-1]["role"] == "user" else [*messages, {"role": "user", "content": ""}]


def conversation_of(episode: Episode, history: int | None, order: str) -> list[Message]:
    """The task's messages, the last `history` turns and the current observation.

    The goal is prepended to the oldest observation in the context, so that it is never dropped and the roles still
    alternate.
    """
    now = len(episode.turns)
    first = 0 if history is None else max(0, now - history)
    *messages, asked = _with_images(opening_of(episode.task), episode.task)
    for index in range(first, now + 1):
        seen = episode.observations[index]
        texts, images = [seen.text], list(seen.images)
        if index == first:
            parts = parts_of(asked)
            texts = [*(part["text"] for part in parts if part["type"] == "text"), episode.goal, *texts]
            images = [*(part["image"] for part in parts if part["type"] == "image"), *images]
        messages.append({"role": "user", "content": _content("\n".join(filter(None, texts)), images, order)})
        if index < now:
            messages.append({"role": "assistant", "content": episode.turns[index].action})
    return messages


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def images_of(conversation: list[Message]) -> list[Any]:
    return [part["image"] for message in conversation for part in parts_of(message) if part["type"] == "image"]


def fingerprint(value: Any) -> int:
    """A seed that depends on the value alone. Objects such as images count by their type."""
    text = json.dumps(value, sort_keys=True, default=lambda item: type(item).__name__)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest()) % 2**31


def _content(text: str, images: list[Any], order: str) -> str | list[dict[str, Any]]:
    if not images:
        return text
    words = [{"type": "text", "text": text}] if text else []
    pictures = [{"type": "image", "image": image} for image in images]
    return words + pictures if order == "text-first" else pictures + words


def _with_images(messages: list[Message], task: Row) -> list[Message]:
    """Add a task's images to its messages. Other values in the image columns are only for the environment."""
    from expspec.runtime.compat.helpers import with_images  # a login node tries environments without torch

    given = task.get("images") or [task.get("image")]
    images = [image for image in given if hasattr(image, "convert")]
    return with_images(messages, images) if images else messages
