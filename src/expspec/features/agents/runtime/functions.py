"""`grpo.tools`: plain functions that the model may call, in TRL's own tool loop."""

import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.secrets import redact_text
from expspec.features.agents.rules import TOOLS
from expspec.features.agents.runtime.stats import EpisodeStats
from expspec.features.agents.runtime.tool_answers import Start, tool_answers
from expspec.features.agents.runtime.tools import count_calls
from expspec.features.agents.tool_rules import NEEDS_CONVERSATIONS, TOOL_DESCRIBED
from expspec.plan.rules.settings import SETTINGS_AGREE
from expspec.runtime.compat.grpo import log_tool_results_as_text, tool_schema
from expspec.runtime.compat.types import GrpoTrainer
from expspec.runtime.job import Build, Declared, Feature
from expspec.sources.rows import Row
from expspec.spec.pins import Function


class Tools(Feature[GrpoTrainer]):
    needs = ("agents", "generation")

    def applies(self) -> bool:
        return self.spec.grpo is not None and bool(self.spec.grpo.tools)

    def configure(self, build: Build) -> None:
        assert self.spec.grpo is not None
        self.grpo = self.spec.grpo
        if isinstance(build.keywords["train_dataset"][0].get("prompt"), str):
            raise RuleViolation(SETTINGS_AGREE.fail(NEEDS_CONVERSATIONS, fix="Give lists of messages.", field=TOOLS))
        self.tools = [self._tool(f"{TOOLS}.{index}", section) for index, section in enumerate(self.grpo.tools)]
        build.keywords["tools"] = list(self.tools)
        build.arguments["max_tool_calling_iterations"] = self.grpo.max_tool_rounds

    def attach(self, trainer: GrpoTrainer) -> None:
        stats = EpisodeStats(self.job, trainer)
        self.job.recorder.listeners.append(stats.stop_if_dead)
        count_calls(trainer, stats.calls)
        log_tool_results_as_text(trainer)
        self.job.held_out_with_tools = functools.partial(tool_answers, trainer, self._start)

    def observe(self, trainer: GrpoTrainer) -> Mapping[str, Any]:
        observed: dict[str, Any] = {}
        for index, (section, tool) in enumerate(zip(self.grpo.tools, self.tools, strict=True)):
            observed[f"{TOOLS}.{index}.args"] = Declared(section.args)
            if tool not in trainer.tools:
                observed[f"{TOOLS}.{index}"] = None
        if self.grpo.max_tool_rounds:
            observed["grpo.max_tool_rounds"] = trainer.max_tool_calling_iterations
        return observed

    def _start(self, slot: int, row: Row) -> Start:
        return Start(row["prompt"], self.tools)

    def _tool(self, field: str, section: Function) -> Callable[..., Any]:
        tool = self.job.function(field)
        try:
            if section.args or section.files:
                tool = _bound(tool, section.args, self.job.path(field).parent if section.files else None)
            tool_schema(tool)
        except Exception as error:
            message = f"`{section.symbol}` cannot be described to the model: {redact_text(str(error))}"
            raise RuleViolation(TOOL_DESCRIBED.fail(message, field=field)) from None
        return tool  # type: ignore[no-any-return]


def _bound(tool: Callable[..., Any], args: Mapping[str, Any], folder: Path | None) -> Callable[..., Any]:
    """The tool with `args` filled in and hidden from the model.

    It runs in `folder`, so that a relative path finds the bundle's copy of a file. An async tool cannot, because the
    working directory belongs to the whole process.
    """

    @functools.wraps(tool)
    def call(**arguments: Any) -> Any:
        with contextlib.chdir(folder) if folder else contextlib.nullcontext():
            return tool(**arguments, **args)

    @functools.wraps(tool)
    async def call_async(**arguments: Any) -> Any:
        return await tool(**arguments, **args)

    signature = inspect.signature(tool)
    bound: Any = call_async if inspect.iscoroutinefunction(tool) else call
    bound.__signature__ = signature.replace(parameters=[p for n, p in signature.parameters.items() if n not in args])
    bound.__annotations__ = {name: hint for name, hint in typing.get_type_hints(tool).items() if name not in args}
    return bound  # type: ignore[no-any-return]
