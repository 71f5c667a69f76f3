"""Private parts of DeepSpeed, accelerate and transformers that sequence parallelism needs."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from expspec.runtime.compat.trainer import private
from expspec.runtime.compat.types import Accelerator

Operation = Callable[..., Any]

# Since transformers 5.15, a Gated DeltaNet layer mixes tokens only through these functions of its module, and passes
# its keyword arguments on to them. Each calls the causal-conv1d or flash-linear-attention kernel if that is installed.
CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
SPLIT = "expspec_split"
"""The keyword argument that says that a layer's input is one part of each sequence."""


def reroute(layer: torch.nn.Module, name: str, replacement: Operation) -> None:
    """Send the calls of a function that have the SPLIT keyword to `replacement(function, split, ...)`."""
    module = sys.modules[type(layer).__module__]
    original = getattr(module, name, None)
    if original is None or getattr(original, "is_rerouted", False):
        return

    @functools.wraps(original, updated=())
    def routed(*arguments: Any, **keywords: Any) -> Any:
        if (split := keywords.pop(SPLIT, None)) is None:
            return original(*arguments, **keywords)
        return replacement(original, split, *arguments, **keywords)

    private(routed).is_rerouted = True
    setattr(module, name, routed)


def allow_recurrent_layers(accelerator: Accelerator) -> None:
    """accelerate refuses linear attention unless it is told that the layers exchange their state."""
    private(accelerator).parallelism_config.sp_handler.sp_allow_recurrent_layers = True


def sequence_group() -> Any:
    """The process group of the ranks that share this rank's sequences. It exists once DeepSpeed has started."""
    from deepspeed.runtime.sequence_parallel.parallel_state_sp import get_sequence_parallel_group

    return get_sequence_parallel_group()


def all_to_all(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    """Send `tensor[i]` to rank i, and stack what the ranks sent here. It is the exchange of DeepSpeed's attention."""
    from deepspeed.sequence.layer import _dim_zero_all_to_all

    received: torch.Tensor = _dim_zero_all_to_all(group, tensor)
    return received
