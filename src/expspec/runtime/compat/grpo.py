"""Hooks into TRL's GRPO trainer. Features that use `Generation` require a release that returns these fields."""

import copy
from collections.abc import Callable, Iterable, Mapping
from inspect import iscoroutinefunction
from typing import Any, NamedTuple, TypeGuard

import torch

from expspec.runtime.compat.helpers import parse_tool_calls
from expspec.runtime.compat.trainer import overrides, private, tokenizer_of
from expspec.runtime.compat.types import Batch, GrpoTrainer, Trainer
from expspec.runtime.wrapping import listen, overridden
from expspec.sources.rows import Row


class Generation(NamedTuple):
    """The completions of one rank's prompts. `logprobs` and `sampling_mask` are None unless vLLM reports them."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    tool_mask: Any
    completions: list[Any]
    logprobs: list[Any] | None
    sampling_mask: list[Any] | None
    extra_fields: dict[str, Any]
    images: list[Any] | None
    tool_images: list[Any]


class GrpoMixin(GrpoTrainer):
    """The base of mixins for GRPO. A mixin overrides the public methods, which TRL's private ones call."""

    last_rewards: torch.Tensor
    """What `compute_rewards` returned for the latest rollout."""
    no_signal_cause: str | None = None
    """Why the latest rollout had no signal, if a mixin knows better than the rewards show."""

    def make_rollout(self, rows: list[Row]) -> Batch:
        """Generate and score completions for this rank's rows, and compute their advantages."""
        return private(super())._generate_and_score_completions(rows)  # type: ignore[no-any-return]

    def generate_completions(self, prompts: list[Any]) -> Generation:
        return Generation(*private(super())._generate(prompts))

    def compute_rewards(self, rows: list[Row], prompts: list[Any], completions: list[Any], ids: Any) -> torch.Tensor:
        """The rewards of all ranks: a row for each completion, and a column for each function."""
        return private(super())._calculate_rewards(rows, prompts, completions, ids)

    def compute_logprobs(self, model: Any, *arguments: Any, **keywords: Any) -> tuple[torch.Tensor, ...]:
        """The log-probability and entropy of each completion token, and the router's auxiliary loss."""
        return tuple(private(super())._get_per_token_logps_and_entropies(model, *arguments, **keywords))

    def _generate_and_score_completions(self, inputs: list[Row]) -> Batch:
        return self.make_rollout(inputs)

    def _generate(self, prompts: list[Any]) -> Any:
        if type(self).generate_completions is GrpoMixin.generate_completions:  # so that any release's tuple will do
            return private(super())._generate(prompts)
        return self.generate_completions(prompts)

    def _calculate_rewards(self, *arguments: Any) -> torch.Tensor:
        self.last_rewards = self.compute_rewards(*arguments)
        return self.last_rewards

    def _get_per_token_logps_and_entropies(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        return self.compute_logprobs(model, *arguments, **keywords)


def is_grpo(trainer: Trainer) -> TypeGuard[GrpoTrainer]:
    """By name, so that an SFT job does not import the GRPO trainer."""
    return any(base.__name__ == "GRPOTrainer" for base in type(trainer).__mro__)


def overrides_rollout(trainer: GrpoTrainer) -> bool:
    return overrides(trainer, "_generate_and_score_completions")


def on_rollout(trainer: GrpoTrainer, listener: Callable[[Batch], None]) -> None:
    listen(trainer, "_generate_and_score_completions", lambda rollout, *_: listener(rollout))


def on_rewards(trainer: GrpoTrainer, listener: Callable[[torch.Tensor, list[Row]], None]) -> None:
    """Call `listener` with the rewards of all ranks, and this rank's rows."""
    listen(trainer, "_calculate_rewards", lambda rewards, rows, *_: listener(rewards, rows))


def on_generation(trainer: GrpoTrainer, listener: Callable[[Generation], None]) -> None:
    listen(trainer, "_generate", lambda result, *_: listener(Generation(*result)))


def on_reward_metric(trainer: GrpoTrainer, listener: Callable[[str], None]) -> None:
    """Call `listener` with the name of each metric that a reward passes to `log_metric`."""
    listen(trainer, "_log_metric", lambda _, name, value: listener(name), with_keywords=True)


def before_logprobs(trainer: GrpoTrainer, edit: Callable[[Batch], None]) -> None:
    """Let `edit` change the keywords of every computation of log-probabilities."""
    original = private(trainer)._get_per_token_logps_and_entropies

    def edited(*arguments: Any, **keywords: Any) -> Any:
        edit(keywords)
        return original(*arguments, **keywords)

    private(trainer)._get_per_token_logps_and_entropies = edited


def wrap_tools(trainer: GrpoTrainer, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap each tool. TRL collects the tools again for every rollout, so this is repeated before each tool loop."""
    live, loop = private(trainer), private(trainer)._tool_call_loop

    def wrapped_loop(*arguments: Any, **keywords: Any) -> Any:
        for tools in (*live._sync_tool_dicts, *live._async_tool_dicts):
            tools.update({name: wrap(tool) for name, tool in tools.items()})
        return loop(*arguments, **keywords)

    live._tool_call_loop = wrapped_loop


def tool_schema(tool: Callable[..., Any]) -> dict[str, Any]:
    """The JSON schema that a chat template shows for the tool. Raises if its hints or docstring are incomplete."""
    from transformers.utils import get_json_schema

    return dict(get_json_schema(tool))


def token_logprobs(trainer: GrpoTrainer, model: Any, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """Score tokens as the loss does, through every mixin and hook."""
    return private(trainer)._get_per_token_logps_and_entropies(model, *arguments, **keywords)[0]


def sample_turn(
    trainer: GrpoTrainer, ids: list[list[int]], images: list[Any] | None, fields: Mapping[str, Any]
) -> tuple[list[list[int]], Any]:
    """One completion for each tokenized prompt, and its log-probabilities if the sampler reports them."""
    completions, logprobs, *_ = private(trainer)._generate_single_turn(ids, images, fields, 1)
    return completions, logprobs


def sample_with_tools(
    trainer: GrpoTrainer, prompts: list[Any], tools: list[list[Any]], config: Any
) -> tuple[list[list[int]], list[Any]]:
    """Run TRL's tool loop on this rank's prompts, each with its own tools, and return the tokens and the messages.

    It samples with transformers and this generation config, and leaves no trace in the trainer or its hooks.
    """

    def named(is_async: bool) -> list[dict[str, Any]]:
        return [{tool.__name__: tool for tool in own if iscoroutinefunction(tool) == is_async} for own in tools]

    live, prompts = private(trainer), copy.deepcopy(prompts)
    with overridden(
        trainer,
        use_vllm=False,
        use_transformers_continuous_batching=False,
        generation_config=config,
        generation_kwargs=None,
        max_completion_length=config.max_new_tokens,
        _sync_tool_dicts=named(False),
        _async_tool_dicts=named(True),
        _batch_environments=[None] * len(prompts),
    ):
        prompt_ids, images, fields = live._tokenize_prompts(prompts)
        ids, _ = sample_turn(trainer, prompt_ids, images, fields)
        tokenizer = tokenizer_of(trainer)
        messages = [[parse_tool_calls(tokenizer, *parts)] for parts in zip(ids, prompt_ids, tools, strict=True)]
        loop = type(live)._tool_call_loop  # not the instance's, which counts the calls as training's
        _, messages, ids, *_ = loop(live, prompts, prompt_ids, ids, messages, None, None, images, fields)
    return ids, messages


def tokenize_prompts(trainer: GrpoTrainer, prompts: list[Any]) -> tuple[list[list[int]], list[Any] | None]:
    """The token ids and the images of each prompt."""
    ids, images, _ = private(trainer)._tokenize_prompts(prompts)
    return ids, images


def take_logged_columns(trainer: GrpoTrainer) -> dict[str, list[Any]]:
    """Remove and return the columns that rewards have passed to `log_extra`."""
    columns = dict(private(trainer)._pending_extra_logs)
    private(trainer)._pending_extra_logs.clear()
    return columns


def set_logged_column(trainer: GrpoTrainer, name: str, values: Iterable[Any]) -> None:
    private(trainer)._pending_extra_logs[name] = list(values)


def log_tool_results_as_text(trainer: GrpoTrainer) -> None:
    """TRL 1.20's `log_completions` takes any list that a tool returned for content parts, and crashes on SQL rows."""

    def as_text(message: dict[str, Any]) -> dict[str, Any]:
        content = message.get("content")
        is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
        return message | {"content": str(content)} if isinstance(content, list) and not is_parts else message

    def rewrite(*_: Any) -> None:
        logged = getattr(trainer, "_logs", {}).get("completion", [])
        for index, completion in enumerate(list(logged)):
            logged[index] = list(map(as_text, completion)) if isinstance(completion, list) else completion

    on_rollout(trainer, rewrite)
