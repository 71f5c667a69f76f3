"""Making rollouts with TRL's GRPO trainer outside its training loop, and with a sampler that is not its own."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any

import torch

from expspec.runtime.compat.trainer import private
from expspec.runtime.compat.types import Batch, GrpoTrainer
from expspec.runtime.wrapping import overridden
from expspec.sources.rows import Row


def make_rollout(trainer: GrpoTrainer, rows: list[Row]) -> Batch:
    """Generate and score completions for this rank's rows as a training step does, through every mixin and hook."""
    trainer.model_wrapped.train()
    return private(trainer)._generate_and_score_completions(rows)  # type: ignore[no-any-return]


def awaited(trainer: GrpoTrainer, scores: Coroutine[Any, Any, Any]) -> Any:
    """The result of an async reward, on the event loop that its clients and locks already belong to."""
    return asyncio.run_coroutine_threadsafe(scores, private(trainer).async_loop).result()


def loading_with(trainer_class: type, load: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside the block, this TRL trainer gets its model from `load`."""
    return overridden(sys.modules[trainer_class.__module__], create_model_from_path=load)


def replace_sampler(trainer: GrpoTrainer, sample: Callable[[list[list[int]], Any], list[list[int]]]) -> None:
    """Have `sample` complete each turn's tokenized prompts, with their images. The trainer's model is never run."""

    def no_logprobs(model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int, *_: Any, **__: Any) -> Any:
        zeros = torch.zeros(len(input_ids), logits_to_keep)
        return zeros, zeros, None

    private(trainer)._generate_single_turn = lambda ids, images, *_, **__: (sample(ids, images), None, None)
    private(trainer)._get_per_token_logps_and_entropies = no_logprobs
