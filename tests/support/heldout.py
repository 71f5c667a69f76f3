"""Held-out rows that the tiny project does not train on, and scorers for them."""

from support.project import WORDS

ANSWERED = [{"role": "assistant", "content": "w7 w8"}]
SCORERS = """
import random

import numpy
import torch

random.seed(1)


def noisy(completion_ids, name, log_extra, skip=None, **kwargs):
    random.random(), numpy.random.rand(), torch.rand(1)
    log_extra("length", [len(ids) for ids in completion_ids])
    return [None if own == skip else sum(ids) % 7 / 7 for ids, own in zip(completion_ids, name)]


def scripted(completions, trainer_state, curve, **kwargs):
    return [curve[trainer_state.global_step]] * len(completions)


def even_first(completion_ids, **kwargs):
    return [ids[0] % 2 == 0 for ids in completion_ids]


def failing(completions, trainer_state, step, **kwargs):
    if trainer_state.global_step == step:
        raise ConnectionError("the judge is away")
    return [len(str(completion)) for completion in completions]
"""


def held_out_rows(count):
    """Prompts of three lengths, so that batches need padding."""
    return [
        {
            "prompt": [{"role": "user", "content": " ".join([WORDS[index]] + ["w55"] * (1 + index % 3))}],
            "completion": [{"role": "assistant", "content": " ".join(WORDS[index % 9 : index % 9 + 1 + index % 2])}],
            "name": f"q{index}",
            "kind": "odd" if index % 2 else "even",
            "video": f"v{index // 2}",
        }
        for index in range(count)
    ]
