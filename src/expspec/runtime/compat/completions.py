"""Reading the completions that TRL's GRPO trainer has scored."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from expspec.runtime.compat.trainer import tokenizer_of
from expspec.runtime.compat.types import GrpoTrainer
from expspec.runtime.wrapping import listen


class Scored(NamedTuple):
    """The rewards of all ranks, with a column for each function, and this rank's part of what was scored."""

    rewards: torch.Tensor
    prompts: Sequence[Any]
    completions: Sequence[Any]
    ids: Sequence[Sequence[int]]


def on_scored(trainer: GrpoTrainer, listener: Callable[[Scored], None]) -> None:
    """Call `listener` after the rewards of a rollout. A subclass of the trainer may pass the arguments by name."""

    def scored(rewards: torch.Tensor, *arguments: Any, **keywords: Any) -> None:
        names = ("inputs", "prompts", "completions", "completion_ids_list")
        given = dict(zip(names, arguments, strict=False)) | keywords
        if given.keys() >= set(names):
            listener(Scored(rewards, *(given[name] for name in names[1:])))

    listen(trainer, "_calculate_rewards", scored, with_keywords=True)


def is_truncated(trainer: GrpoTrainer, ids: Sequence[int]) -> bool:
    """Whether TRL counts a completion as truncated. Older releases have no `eos_token_ids`, and one stop token."""
    tokenizer = tokenizer_of(trainer)
    stops = [*getattr(trainer, "eos_token_ids", ()), tokenizer.eos_token_id, tokenizer.pad_token_id]
    return len(ids) > 0 and ids[-1] not in stops
