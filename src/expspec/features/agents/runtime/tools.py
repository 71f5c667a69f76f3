"""TRL's tool environments, whose methods are the tools. TRL trains on them unchanged; this counts their errors."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from accelerate.utils import gather_object

from expspec.features.agents.runtime.environments import described, finite, result_of
from expspec.features.agents.runtime.episode import Episode, Message, opening_of, parts_of
from expspec.features.agents.runtime.rollout import RolloutRunner
from expspec.runtime.compat.grpo import on_generation, wrap_tools
from expspec.runtime.compat.helpers import parse_tool_calls
from expspec.runtime.compat.types import GrpoTrainer
from expspec.sources.rows import Row


def tools_of(environment: Any) -> dict[str, Callable[..., Any]]:
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {
        name: getattr(environment, name) for name in names if name not in ("reset", "get_reward") and name[0] != "_"
    }


def reset_for(environment: Any, task: Row) -> list[Message]:
    """Reset the environment, and return the task's prompt with the first observation appended, as TRL does."""
    *earlier, asked = opening_of(task)
    seen = environment.reset(**task) or ""
    if isinstance(seen, str) and isinstance(asked["content"], str):
        return [*earlier, {**asked, "content": asked["content"] + seen}]
    return [*earlier, {**asked, "content": parts_of(asked) + parts_of({"content": seen})}]


def count_calls(trainer: GrpoTrainer, report: Callable[[list[str | None]], None]) -> None:
    """After each rollout, report the tool calls of all ranks: None for a success, else the error.

    A call of an unknown tool, or with wrong arguments, is the policy's mistake and is not counted.
    """
    calls: list[str | None] = []

    def on_rollout(*_: Any) -> None:
        everyone = gather_object(list(calls))
        calls.clear()
        if trainer.model.training:
            report(everyone)

    wrap_tools(trainer, lambda tool: _counted(tool, calls))
    on_generation(trainer, on_rollout)


def _counted(tool: Callable[..., Any], calls: list[str | None]) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        inspect.signature(tool).bind(**arguments)
        try:
            result = tool(**arguments)
        except Exception as error:
            calls.append(described(error))
            raise
        if inspect.isawaitable(result):
            return awaited(result)
        calls.append(None)
        return result

    async def awaited(pending: Any) -> Any:
        try:
            result = await pending
        except Exception as error:
            calls.append(described(error))
            raise
        calls.append(None)
        return result

    return functools.wraps(tool)(call)


@dataclass(frozen=True)
class ToolRolloutRunner(RolloutRunner):
    """Runs held-out tasks: tool calls until the policy answers without one, or for at most `max_steps` rounds."""

    messages: dict[int, list[Message]] = field(default_factory=dict)

    def start(self, episodes: dict[int, Episode]) -> None:
        self.messages.clear()
        self.environments.run(self._reset, episodes)

    def view(self, episode: Episode) -> list[Message]:
        return list(self.messages[id(episode)])

    def act(self, episodes: dict[int, Episode]) -> None:
        self.environments.run(self._call, episodes)

    async def _reset(self, environment: Any, episode: Episode) -> None:
        self.messages[id(episode)] = reset_for(environment, episode.task)

    async def _call(self, environment: Any, episode: Episode) -> None:
        tools, turn, messages = tools_of(environment), episode.turns[-1], self.messages[id(episode)]
        answer = parse_tool_calls(self.encoder.tokenizer, turn.completion, turn.prompt, list(tools.values()))
        messages.append(answer)
        if answer.get("tool_calls") and len(episode.turns) <= self.environments.section.max_steps:
            for call in (call["function"] for call in answer["tool_calls"]):
                result = await _result(tools, call, episode)
                content = result if isinstance(result, list) else str(result)
                messages.append({"role": "tool", "name": call["name"], "content": content})
            return
        has_reward = hasattr(environment, "get_reward")
        episode.rewards.append(finite(await result_of(environment.get_reward()), "the reward") if has_reward else 0.0)
        episode.info["success"] = getattr(environment, "success", episode.rewards[-1] > 0)
        episode.ending = "max_steps" if answer.get("tool_calls") else "terminated"


async def _result(tools: dict[str, Callable[..., Any]], call: dict[str, Any], episode: Episode) -> Any:
    """Call a tool. As in training, an exception becomes the tool's response."""
    episode.info.setdefault("tool_errors", 0)
    try:
        if call["name"] not in tools:
            raise ValueError(f"Tool {call['name']} not found.")
        return await result_of(tools[call["name"]](**call["arguments"]))
    except Exception as error:
        episode.info["tool_errors"] += 1
        return {"error": str(error)}
