"""Running held-out tasks."""

import copy
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from expspec.features.agents.runtime.encoding import Encoder, Prompts
from expspec.features.agents.runtime.environments import Environments
from expspec.features.agents.runtime.episode import Episode, fingerprint
from expspec.features.agents.runtime.rollout import RolloutRunner
from expspec.features.agents.runtime.tools import ToolRolloutRunner, tools_of
from expspec.sources.rows import Row

Result = dict[str, Any]


def make_runner(
    environments: Environments,
    processor: Any,
    options: Mapping[str, Any],
    max_prompt_tokens: int | None,
    gather: Callable[[list[Any]], list[Any]] = list,
) -> RolloutRunner:
    if environments.section.protocol == "steps":
        return RolloutRunner(environments, Encoder(processor, options), max_prompt_tokens, gather)
    tools = list(tools_of(environments.instance(0)).values())
    return ToolRolloutRunner(environments, Encoder(processor, {**options, "tools": tools}), max_prompt_tokens, gather)


def run_held_out_rows(
    runner: RolloutRunner, model: Any, config: GenerationConfig, rows: Sequence[Row], batch_size: int, **generating: Any
) -> list[Result]:
    """Run this rank's rows. A row's seed comes from its content, so every evaluation starts from the same states."""
    ends = set(np.atleast_1d(config.eos_token_id).tolist())
    if runner.encoder.sees_images:  # as in training: an action must not contain an image token
        config = copy.deepcopy(config)
        config.suppress_tokens = [model.config.image_token_id]

    def sample(prompts: Prompts) -> tuple[list[list[int]], None]:
        inputs = runner.encoder.tensors(prompts, prompts.ids, "left", model.device)
        with torch.no_grad():
            output = model.generate(**inputs, generation_config=config, **generating)
        answers = output[:, inputs["input_ids"].size(1) :].tolist()
        return [ids[: next((i + 1 for i, token in enumerate(ids) if token in ends), None)] for ids in answers], None

    results: list[Result] = []
    for start in range(0, max(runner.gather([len(rows)])), batch_size):
        episodes = [Episode(row, fingerprint(_given(row))) for row in rows[start : start + batch_size]]
        runner.run(episodes, sample)
        results += map(_result, episodes)
    return results


def _given(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "prompt" and value is not None}


def _result(episode: Episode) -> Result:
    """An episode's score and metrics. One that ended in an environment error has no score."""
    actions = [turn.action for turn in episode.turns]
    if episode.error:
        completion = "\n".join([*actions, f"[environment error] {episode.error}"])
        return {"score": None, "extra": {"environment_errors": 1.0}, "completion": completion}
    extra = {name: float(value) for name, value in episode.info.items() if isinstance(value, Real)}
    extra = {name: value for name, value in extra.items() if name not in ("success", "score_only")}
    extra |= {"turns": float(len(actions)), "return": sum(episode.rewards), "environment_errors": 0.0}
    return {"score": int(episode.success), "extra": extra, "completion": "\n".join(actions)}
