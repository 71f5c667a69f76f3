"""Checksums of live tensors, computed on the device that holds them."""

import zlib
from collections.abc import Iterable

import torch

_CHUNK_BYTES = 2**24
_ODD = 0x1E3779B97F4A7C15


def checksum(tensor: torch.Tensor) -> int:
    """A 64-bit checksum of the tensor's bits. It is 0 for a tensor of zeros.

    Each 64-bit word enters with its square, so that rounding errors in opposite directions do not cancel.
    """
    raw = tensor.data.contiguous().view(-1).view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)
    total = torch.zeros((), dtype=torch.int64, device=raw.device)
    for chunk in raw.split(_CHUNK_BYTES) if raw.numel() else ():
        if chunk.numel() % 8 or chunk.storage_offset() % 8:
            chunk = torch.cat([chunk, chunk.new_zeros(-chunk.numel() % 8)])
        words = chunk.view(torch.int64)
        total += (words + _ODD).mul_(words).sum()
    return int(total) % 2**64


def combined(checksums: Iterable[tuple[object, int]]) -> int:
    """One checksum of several labelled ones, which changes if two of them swap their labels."""
    return sum((2 * zlib.crc32(str(label).encode()) + 1) * value for label, value in checksums) % 2**64
