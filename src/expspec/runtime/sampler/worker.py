"""The code that runs inside vLLM's workers. Compiled bundles name `WorkerExtension`, so its path never changes."""

import re
from collections import defaultdict
from collections.abc import Callable

import torch

from expspec.models.names import component, vision_part
from expspec.runtime.checksums import checksum, combined

WHOLE = "the model"
_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks|h)\.(\d+)\.")

Checksums = dict[str, str]
"""A checksum of one worker's weights for each part of the model, and for `WHOLE`."""


def part_of(name: str) -> str:
    """The part of a model that a tensor is in. vLLM renames, fuses and splits tensors, but only within these parts."""
    if vision_part(name) == "tower":
        return "the vision tower"
    layer = _LAYER.search(name)
    return f"layer {layer[1]}" if layer and component(name) == "language" else WHOLE


def weight_checksums(model: torch.nn.Module) -> Checksums:
    parts = defaultdict(list)
    for name, parameter in model.named_parameters():
        labelled = (name, checksum(parameter))
        for part in {part_of(name), WHOLE}:
            parts[part].append(labelled)
    return {part: f"{combined(values):016x}" for part, values in parts.items()}


class WorkerExtension:
    """Methods that a vLLM server adds to its workers, and that the trainer calls through `/collective_rpc`."""

    get_model: Callable[[], torch.nn.Module]

    def expspec_checksums(self) -> Checksums:
        return weight_checksums(self.get_model())

    def expspec_reseed(self, seed: str) -> None:
        from transformers import set_seed

        set_seed(int(seed))
