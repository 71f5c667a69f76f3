"""Detecting whether a step changed any trainable weight, without keeping a second copy of the weights."""

from collections.abc import Callable, Sequence

import torch

SAMPLED_TENSORS = 48
SAMPLED_ELEMENTS = 256
PLENTY = 32
BLOCK = 1024
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightProbe:
    """Compares a small sample of the weights before and after each step.

    In bf16 at a low learning rate, so few weights change that a sample can miss them. So unless the last step changed
    much of the sample, all weights are also compared, by a checksum of each block of 1,024.
    """

    def __init__(self, weights: Callable[[], Sequence[torch.Tensor]]) -> None:
        self._weights = weights
        self._sample: torch.Tensor | None = None
        self._sums: list[torch.Tensor] | None = None
        self.finite = True

    def start(self) -> None:
        self._sample, self._sums = self._take_sample(), self._checksums()

    def moved(self) -> bool:
        """Whether the weights differ from what they were at the last call."""
        assert self._sample is not None, "start() comes first"
        before, self._sample = self._sample, self._take_sample()
        self.finite = bool(self._sample.isfinite().all())
        changed = int((before != self._sample).sum())
        sums, self._sums = self._sums, None if changed >= PLENTY else self._checksums()
        if changed or sums is None or self._sums is None:
            return changed > 0
        return any(not torch.equal(old, new) for old, new in zip(sums, self._sums, strict=True))

    def _flat(self) -> list[torch.Tensor]:
        return [tensor.reshape(-1) for tensor in self._weights() if tensor.numel()]

    def _take_sample(self) -> torch.Tensor:
        tensors = self._flat()
        # Odd strides cover both matrices in LoRA's A, B, A, B, ... order, and more than one column of a matrix.
        chosen = tensors[:: len(tensors) // SAMPLED_TENSORS | 1]
        parts = [flat[:: flat.numel() // SAMPLED_ELEMENTS | 1].float().to(chosen[0].device) for flat in chosen]
        return torch.cat(parts).cpu() if parts else torch.zeros(0)

    def _checksums(self) -> list[torch.Tensor]:
        sums = []
        for flat in self._flat():
            bits = flat.view(_INTEGERS[flat.element_size()])
            whole = bits.numel() // BLOCK * BLOCK
            sums.append(torch.cat([bits[:whole].view(-1, BLOCK).sum(dim=1, dtype=bits.dtype), bits[whole:]]))
        return sums
