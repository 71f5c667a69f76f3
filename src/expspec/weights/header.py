"""Reading and validating the header of a safetensors file."""

import json
import math
import os
from collections import Counter
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeGuard

from expspec.core.errors import RuleViolation
from expspec.core.rules import Rule
from expspec.core.text import LFS_POINTER, display_path, pluralize

READABLE = Rule(
    "weights-readable",
    reason="Truncated, incomplete or ambiguous weight files cannot be checked, and some loaders accept them silently.",
    fix="Copy or download the files again, or save the model again.",
)

MAX_HEADER_BYTES = 32 * 2**20
MAX_DIMENSIONS = 32

FLOAT_BITS = {
    "F64": 64,
    "F32": 32,
    "F16": 16,
    "BF16": 16,
    "F6_E2M3": 6,
    "F6_E3M2": 6,
    "F4": 4,
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"), 8),
}
BITS = {**FLOAT_BITS, "BOOL": 8, "C64": 64, **{f"{sign}{bits}": bits for sign in "IU" for bits in (8, 16, 32, 64)}}

_PICKLE_MARKS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


@dataclass(slots=True, unsafe_hash=True)  # never changed, but `frozen` would make it several times slower to build
class TensorInfo:
    """A tensor's location in a file. `dtype` is safetensors' name (`BF16`); `offset` is from the file's start."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path
    offset: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * BITS[self.dtype] // 8

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_BITS


def damage(path: Path, message: str, **details: Any) -> RuleViolation:
    return RuleViolation(READABLE.fail(message, file=display_path(path), **details))


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(LFS_POINTER):
        raise damage(path, f"{path.name} is a Git LFS pointer, not the file itself.", fix="Run `git lfs pull`.")


def read_header(path: Path) -> list[TensorInfo]:
    """The file's tensors in storage order. Raises `RuleViolation` unless they fill the file exactly."""
    text, size = _header_bytes(path)
    position = 8 + len(text)
    entries = _parse(path, text)
    _without_duplicates(path, entries.pop("__metadata__", None))
    spans = sorted((_tensor(path, name, entry, position) for name, entry in entries.items()), key=itemgetter(0, 1))
    for begin, end, tensor in spans:
        if begin != position:
            problem = "overlaps the tensor before it" if begin < position else "follows a gap"
            raise damage(path, f"{path.name} is corrupt: {tensor.name} {problem}.")
        position = end
    if size < position:
        message = f"{path.name} is truncated: it has {size:,} of its {position:,} bytes."
        raise damage(path, message, expected=position, observed=size)
    if size > position:
        message = f"{path.name} is corrupt: it has {pluralize(size - position, 'byte')} after its last tensor."
        raise damage(path, message, expected=position, observed=size)
    return [tensor for _, _, tensor in spans]


def _header_bytes(path: Path) -> tuple[bytes, int]:
    if not path.is_file():
        raise damage(path, f"{path.name} is {'not a file' if path.exists() else 'a link to a file that is missing'}.")
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(len(LFS_POINTER))
        refuse_lfs_pointer(path, head)
        if size < 10:
            raise damage(path, f"{path.name} is truncated: it has {pluralize(size, 'byte')}.")
        if head.startswith(_PICKLE_MARKS):
            raise damage(path, f"{path.name} is a pickle under the name of a safetensors file, and is never opened.")
        if not head[8:].lstrip().startswith(b"{"):
            raise damage(path, f"{path.name} is not a safetensors file: it does not begin with a header.")
        length = int.from_bytes(head[:8], "little")
        if length > MAX_HEADER_BYTES:
            message = f"{path.name} announces a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}."
            raise damage(path, message)
        if 8 + length > size:
            raise damage(path, f"{path.name} is truncated: it ends inside its header, after {size:,} bytes.")
        file.seek(8)
        return file.read(length), size


def _parse(path: Path, text: bytes) -> dict[str, Any]:
    """The header's entries. Each object within is a tuple of (key, value), in which a duplicate key still shows."""
    try:
        return _without_duplicates(path, json.loads(text.decode(), object_pairs_hook=tuple))
    except (ValueError, RecursionError):
        raise damage(path, f"{path.name} is corrupt: its header is not valid JSON.") from None


def _without_duplicates(path: Path, pairs: Any) -> dict[str, Any]:
    entries = dict(pairs) if type(pairs) is tuple else {}
    if entries and len(entries) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise damage(path, f"{path.name} has a duplicate name, {name}: a loader would silently keep one of the two.")
    return entries


def _tensor(path: Path, name: str, entry: Any, data_start: int) -> tuple[int, int, TensorInfo]:
    """The positions of a tensor's first byte and of the byte after its last, and the tensor."""
    fields = _without_duplicates(path, entry)
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not (type(dtype) is str and is_shape(shape) and _is_sizes(offsets, 2, 2)):
        raise damage(path, f"{path.name} is corrupt: the entry for {name} has no valid dtype, shape and offsets.")
    if dtype not in BITS:
        raise damage(path, f"{name} in {path.name} has the unknown dtype {dtype[:20]!r}.")
    begin, end = data_start + offsets[0], data_start + offsets[1]
    if math.prod(shape) * BITS[dtype] != (end - begin) * 8:
        raise damage(path, f"{path.name} is corrupt: {name} is {dtype} {shape} but has {end - begin:,} bytes.")
    return begin, end, TensorInfo(name, tuple(shape), dtype, path, begin)


def is_shape(value: Any) -> TypeGuard[list[int]]:
    return _is_sizes(value, 0, MAX_DIMENSIONS)


def _is_sizes(value: Any, min_length: int, max_length: int) -> TypeGuard[list[int]]:
    if type(value) is not list or not min_length <= len(value) <= max_length:
        return False
    for size in value:  # noqa: SIM110 (`all` is several times slower on such short lists)
        if type(size) is not int or not 0 <= size < 2**63:
            return False
    return True
