"""Matching each saved tensor with the base tensor that it started from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from expspec.models.names import component, head_of, is_buffer, is_head, match_names, token_embeddings_of
from expspec.weights.dtypes import is_plain_float
from expspec.weights.header import TensorInfo, damage
from expspec.weights.stream import read_values

Tensors = Mapping[str, TensorInfo]
Pair = tuple[TensorInfo, TensorInfo]

_TAIL = 32


@dataclass
class Pairing:
    """Tensors matched as (saved, base). Those in `pairs` can be compared, including resized embeddings."""

    pairs: list[Pair] = field(default_factory=list)
    misshapen: list[Pair] = field(default_factory=list)
    quantised: list[Pair] = field(default_factory=list)
    extra: list[TensorInfo] = field(default_factory=list)
    missing: list[TensorInfo] = field(default_factory=list)


def counterparts(names: Iterable[str], base: Tensors) -> dict[str, TensorInfo]:
    """The base's tensor for each name that has one. The head of a tied base is its embeddings."""
    names = list(names)
    found = {name: base[theirs] for name, theirs in match_names(names, base).items()}
    head = head_of(names) if len(found) < len(names) else None
    if head and head not in found and not head_of(base) and (tokens := token_embeddings_of(base)):
        found[head] = base[tokens]
    return found


def pair_up(saved: Tensors, base: Tensors, *, tied: bool) -> Pairing:
    """Match saved tensors with the base's. With `tied`, an output head that was not saved is not missing."""
    pairing = Pairing()
    found = counterparts(saved, base)
    for name, new in saved.items():
        old = found.get(name)
        if old is None:
            if not is_buffer(name):
                pairing.extra.append(new)
        elif new.dtype != old.dtype and (is_quantised(new, saved) or is_quantised(old, base)):
            pairing.quantised.append((new, old))
        elif new.shape == old.shape or is_resized(new, old):
            pairing.pairs.append((new, old))
        else:
            pairing.misshapen.append((new, old))
    used = {old.name for old in found.values()}
    if tied and len(used) < len(base) and (head := head_of(base)):
        shared = {head, token_embeddings_of(base) or head}
        used |= shared if used & shared else set()
    pairing.missing = [old for name, old in base.items() if name not in used and not is_buffer(name)]
    return pairing


def is_quantised(tensor: TensorInfo, among: Tensors) -> bool:
    """Whether the tensor holds quantised values, which have meaning only together with a scale."""
    if not tensor.is_float:
        return tensor.name.endswith("weight")
    scales = (f"{tensor.name}_scale", f"{tensor.name}_scale_inv")
    return not is_plain_float(tensor.dtype) and any(name in among for name in scales)


def is_resized(new: TensorInfo, old: TensorInfo) -> bool:
    """Whether two embeddings or heads differ only in the size of their vocabulary."""
    same_width = len(new.shape) == len(old.shape) > 0 and new.shape[1:] == old.shape[1:]
    by_token = is_head(new.name) or component(new.name) == "embeddings"
    return by_token and same_width and new.shape != old.shape and min(new.elements, old.elements) > 0


def reject_zeroed_tails(saved: Tensors, pairs: Iterable[Pair]) -> None:
    """Reject a file that ends in zeros, as an interrupted copy does. The zeros would look like an update."""
    last = {id(tensor.file): tensor for tensor in saved.values() if 0 not in tensor.shape}  # a path is slow to hash
    for new, old in pairs:
        if last.get(id(new.file)) is new and new.shape == old.shape and new.elements >= _TAIL // 4:
            start = max(0, new.elements - _TAIL)
            before = read_values(old, start)
            if not read_values(new, start).any() and np.count_nonzero(before) > before.size / 2:
                message = (
                    f"{new.file.name} ends in zeros where the base has values ({new.name}): a write was cut short."
                )
                raise damage(new.file, message)
