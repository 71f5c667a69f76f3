"""Sequence parallelism for Gated DeltaNet layers, which DeepSpeed's Ulysses does not reach.

Such a layer mixes tokens twice. Its short causal convolution gets the last tokens of the previous rank's part. For the
delta rule, the ranks trade parts of the sequence for heads, as Ulysses does for attention: each runs the whole sequence
through its share of the heads. Projections, gates and norms stay on the rank's own tokens. So no rank holds all heads
of a whole sequence, no weight is sliced, and adapters, quantization and sharding are unaffected.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad

from expspec.core.errors import RuleViolation
from expspec.plan.rules.sequence_parallel import FIELD, SEQUENCE_PARALLEL
from expspec.runtime.compat.ulysses import (
    CONVOLUTION,
    DELTA_RULE,
    SPLIT,
    Operation,
    all_to_all,
    reroute,
    sequence_group,
)

ROW_INDEX, ROW_BOUNDS = "whole_seq_idx", "whole_cu_seqlens"
"""The keys in a packed batch of each token's row and of the rows' offsets, both for the whole sequence."""


@dataclass
class Split:
    """One forward pass of one layer on a part of each sequence. `done` names the operations that saw the rest."""

    group: Any
    row_index: torch.Tensor | None = None
    row_bounds: torch.Tensor | None = None
    done: set[str] = field(default_factory=set)

    def to_heads(self, tensor: torch.Tensor) -> torch.Tensor:
        """From (batch, own tokens, heads, ...) to (batch, all tokens, own heads, ...)."""
        by_rank = tensor.unflatten(2, (self.group.size(), -1)).movedim(2, 0)
        return all_to_all(by_rank, self.group).movedim(0, 1).flatten(1, 2)

    def to_tokens(self, tensor: torch.Tensor) -> torch.Tensor:
        """The inverse of `to_heads`."""
        by_rank = tensor.unflatten(1, (self.group.size(), -1)).movedim(1, 0)
        return all_to_all(by_rank, self.group).movedim(0, 2).flatten(2, 3)

    def tokens_before(self, tensor: torch.Tensor, count: int) -> torch.Tensor:
        """The `count` tokens before this rank's (batch, own tokens, channels), with zeros before the sequence starts.

        Short parts make them span several ranks. The first rank slices the exchanged tensor too, since every rank must
        take part in the exchange of the backward pass.
        """
        tail = tensor[:, -count:]
        tails = all_to_all(tail.expand(self.group.size(), *tail.shape), self.group).movedim(0, 1).flatten(1, 2)
        return pad(tails, (0, 0, count, 0)).narrow(1, self.group.rank() * tail.shape[1], count)


def split_layers(model: torch.nn.Module) -> int:
    """Make the model's Gated DeltaNet layers work on parts of sequences while they train. Returns their number."""
    layers = [module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet")]
    for layer in layers:
        reroute(layer, CONVOLUTION, _convolution)
        reroute(layer, DELTA_RULE, _delta_rule)
        layer.register_forward_pre_hook(_mark_as_split, with_kwargs=True)
        layer.register_forward_hook(_require_exchanges, with_kwargs=True)
    return len(layers)


def _mark_as_split(layer: torch.nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    """In evaluation every rank has whole rows, as it has for DeepSpeed's attention."""
    if not layer.training:
        return None
    split = Split(sequence_group(), keywords.get(ROW_INDEX), keywords.get(ROW_BOUNDS))
    others = {name: value for name, value in keywords.items() if name not in (ROW_INDEX, ROW_BOUNDS)}
    return arguments, others | {SPLIT: split}


def _require_exchanges(layer: torch.nn.Module, arguments: Any, keywords: dict[str, Any], output: Any) -> None:
    """Stop if other code has replaced the layer's, since the loss would not show that the gradients are wrong."""
    if layer.training and (skipped := sorted({CONVOLUTION, DELTA_RULE} - keywords[SPLIT].done)):
        message = (
            f"{type(layer).__name__} did not call transformers' `{skipped[0]}`, so it saw only this device's part of "
            "the sequence, and the gradients would be wrong."
        )
        fix = f"Use transformers' own code for this layer, or remove `{FIELD}`."
        raise RuleViolation(SEQUENCE_PARALLEL.fail(message, fix=fix, field=FIELD))


def _convolution(
    convolve: Operation, split: Split, states: torch.Tensor, weight: torch.Tensor, *arguments: Any, **keywords: Any
) -> torch.Tensor:
    """`states` is (batch, channels, own tokens). Channels stay last in memory, as causal-conv1d needs for packing."""
    split.done.add(CONVOLUTION)
    reach, length = (weight.shape[-1] - 1) * keywords.get("dilation", 1), states.shape[-1]
    if reach:
        own = states.transpose(1, 2)
        states = torch.cat([split.tokens_before(own, reach), own], dim=1).transpose(1, 2)
    if split.row_index is not None:
        rows = pad(split.row_index, (reach, 0)).narrow(1, split.group.rank() * length, reach + length)
        keywords["seq_idx"] = rows.contiguous()
    convolved: torch.Tensor = convolve(states, weight, *arguments, **keywords)
    return convolved[..., reach:]


def _delta_rule(
    scan: Operation, split: Split, *query_key_value: torch.Tensor, g: torch.Tensor, beta: torch.Tensor, **keywords: Any
) -> tuple[torch.Tensor, None]:
    """A key head serves consecutive value heads, so equal slices of both stay together."""
    split.done.add(DELTA_RULE)
    query, key, value, g, beta = map(split.to_heads, (*query_key_value, g, beta))
    output, _ = scan(query, key, value, g=g, beta=beta, **keywords | {"cu_seqlens": split.row_bounds})
    return split.to_tokens(output), None
