"""How far one tensor lies from another, by value, in one pass over both."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from expspec.weights.dtypes import HALVES, count_nonfinite, decode, is_plain_float, rounded
from expspec.weights.header import BITS, TensorInfo
from expspec.weights.stream import BLOCK, Progress, blocks, in_threads, scratch

_PIECE = 32 * BLOCK
_BATCH = 2**17
_SAMPLE = 4096


@dataclass(slots=True)
class Change:
    """Sums over elements. `max_abs` and `squares` cover finite differences.

    `recast` counts the changed elements that are just the old value in another precision, and `inherited` the
    non-finite ones that were so before.
    """

    elements: int = 0
    changed: int = 0
    recast: int = 0
    nonfinite: int = 0
    inherited: int = 0
    max_abs: float = 0.0
    squares: float = 0.0

    @property
    def l2(self) -> float:
        return math.sqrt(self.squares)

    @property
    def updated(self) -> int:
        return self.changed - self.recast

    def include(self, other: "Change") -> None:
        self.elements += other.elements
        self.changed += other.changed
        self.recast += other.recast
        self.nonfinite += other.nonfinite
        self.inherited += other.inherited
        self.max_abs = max(self.max_abs, other.max_abs)
        self.squares += other.squares

    def add(self, differences: np.ndarray) -> None:
        """Count a flat block of differences."""
        changed = int(np.count_nonzero(differences != 0))
        if not changed:
            return
        self.changed += changed
        largest = max(float(differences.max(initial=0)), -float(differences.min(initial=0)))
        if not 1e-15 < largest < 1e15:  # float32 cannot hold the squares, or a difference is not finite
            differences = differences[np.isfinite(differences)].astype(np.float64)
            largest = float(np.abs(differences).max(initial=0))
        self.max_abs = max(self.max_abs, largest)
        # Short float32 sums, added up in float64: one long float32 sum can be several percent low.
        whole = differences.size - differences.size % 1024
        rows, rest = differences[:whole].reshape(-1, 1024), differences[whole:]
        self.squares += float(np.vecdot(rows, rows).sum(dtype=np.float64)) + float(np.vecdot(rest, rest))


def total(changes: Iterable[Change]) -> Change:
    result = Change()
    for change in changes:
        result.include(change)
    return result


def compare(pairs: Sequence[tuple[TensorInfo, TensorInfo | None]], progress: Progress | None = None) -> list[Change]:
    """The change from old to new for each (new, old). Elements with no old value are only checked for being finite."""
    pieces = []
    for index, (new, old) in enumerate(pairs):
        shared = 0 if old is None else min(new.elements, old.elements)
        for partner, begin, end in ((old, 0, shared), (None, shared, new.elements)):
            pieces += [(index, new, partner, start, min(start + _PIECE, end)) for start in range(begin, end, _PIECE)]
    sizes = [stop - start for *_, start, stop in pieces]
    results = in_threads(lambda piece: _compare_piece(*piece[1:]), pieces, sizes, progress)
    changes = [Change() for _ in pairs]
    for (index, *_), result in zip(pieces, results, strict=True):
        changes[index].include(result)
    return changes


def _compare_piece(new: TensorInfo, old: TensorInfo | None, start: int, stop: int) -> Change:
    if old is None:
        nonfinite = sum(count_nonfinite(bits, new.dtype) for bits in blocks(new, start, stop, "new"))
        return Change(stop - start, nonfinite=nonfinite)
    tally = _Tally(new.dtype, old.dtype, stop - start)
    for after, before in zip(blocks(new, start, stop, "new"), blocks(old, start, stop, "old"), strict=True):
        tally.feed(after, before)
    return tally.result()


class _Tally:
    """Compares blocks as bits where it can, and widens only the elements that differ."""

    def __init__(self, new: str, old: str, elements: int) -> None:
        self.new, self.old = new, old
        self.change = Change(elements)
        self.waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self.waiting_size = 0
        plain = is_plain_float(new) and is_plain_float(old)
        self.narrowed = plain and new != old and BITS[new] <= BITS[old]
        # The precisions in which the model may have been held between loading and saving.
        self.detours = [dtype for dtype in HALVES if plain and dtype != old]

    def feed(self, after: np.ndarray, before: np.ndarray) -> None:
        if nonfinite := count_nonfinite(after, self.new):
            self._feed_nonfinite(decode(after, self.new), decode(before, self.old), nonfinite)
            return
        positions = _sparse_differences(after, before) if self.new == self.old else None
        if positions is None:
            for start in range(0, after.size, _BATCH):
                self._add_bits(after[start : start + _BATCH], before[start : start + _BATCH])
        elif positions.size:
            self.waiting.append((after.take(positions, mode="clip"), before.take(positions, mode="clip")))
            self.waiting_size += positions.size
            if self.waiting_size >= _BATCH:
                self._flush()

    def result(self) -> Change:
        self._flush()
        if self.detours:
            self.change.recast = self.change.changed
        return self.change

    def _feed_nonfinite(self, after: np.ndarray, before: np.ndarray, nonfinite: int) -> None:
        inherited = ~np.isfinite(after) & ((after == before) | (np.isnan(after) & np.isnan(before)))
        self.change.nonfinite += nonfinite
        self.change.inherited += int(np.count_nonzero(inherited))
        self._add(after[~inherited], before[~inherited])

    def _flush(self) -> None:
        if self.waiting:
            after, before = (np.concatenate(side) for side in zip(*self.waiting, strict=True))
            self.waiting, self.waiting_size = [], 0
            self._add_bits(after, before)

    def _add_bits(self, after: np.ndarray, before: np.ndarray) -> None:
        self._add(
            decode(after, self.new, scratch("after", np.uint32, after.size)),
            decode(before, self.old, scratch("before", np.uint32, after.size)),
        )

    def _add(self, after: np.ndarray, before: np.ndarray) -> None:
        changed = self.change.changed
        self.change.add(
            np.subtract(after, before, out=scratch("difference", np.result_type(after, before), after.size))
        )
        if self.change.changed == changed:
            return
        if self.narrowed:
            self.change.recast += int(np.count_nonzero((after != before) & (after == rounded(before, self.new))))
        self.detours = [dtype for dtype in self.detours if self._explains(dtype, after, before)]

    def _explains(self, detour: str, after: np.ndarray, before: np.ndarray) -> bool:
        if after.size > _SAMPLE and not self._explains(detour, after[:_SAMPLE], before[:_SAMPLE]):
            return False
        differs = after != before
        return np.array_equal(after[differs], rounded(rounded(before[differs], detour), self.new))


def _sparse_differences(after: np.ndarray, before: np.ndarray) -> np.ndarray | None:
    """Where the bits differ, or None where so many do that picking them out would be slower than taking all."""
    differs = np.not_equal(after, before, out=scratch("differs", np.bool_, after.size))
    sample = np.count_nonzero(differs[:_SAMPLE]) / min(_SAMPLE, after.size)
    if sample > 0.25:
        return None
    if after.size % 8 or not 0.005 < sample < 0.1:
        return differs.nonzero()[0]
    # Below a density of a tenth, numpy searches with branches that the processor mispredicts. Two rounds, first for
    # groups of eight and then within those, are each dense enough for its branch-free search.
    groups = differs.view(np.uint64)
    hit = (groups != 0).nonzero()[0]
    within = groups.take(hit, mode="clip").view(np.bool_).nonzero()[0]
    positions = hit.take(within >> 3, mode="clip")
    positions <<= 3
    within &= 7
    positions += within
    return positions
