"""Measuring the element-wise difference between saved tensors and their starting values, in one pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from expspec.weights.dtypes import HALVES, NAMES, count_nonfinite, decode, is_plain_float, rounded
from expspec.weights.header import BITS, TensorInfo
from expspec.weights.stream import BLOCK, Progress, blocks, in_threads, read_stacked, scratch

_PIECE = 32 * BLOCK
_BATCH = 2**17
_SAMPLE = 4096
_SUM_LENGTH = 1024
_DENSE = 0.25
"""Above this share of differing elements, it is faster to subtract all elements than to select them."""
_MIN_SQUARABLE, _MAX_SQUARABLE = 1e-15, 1e15
"""The range in which float32 can hold a sum of squares."""


@dataclass(slots=True)
class Change:
    """Statistics of a difference between tensors. `max_abs` and `squares` cover finite differences only.

    `recast` counts the elements that changed only by a cast to another dtype. `inherited` counts the non-finite
    elements that were already so in the base.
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
        if not _MIN_SQUARABLE < largest < _MAX_SQUARABLE:
            differences = differences[np.isfinite(differences)].astype(np.float64)
            largest = float(np.abs(differences).max(initial=0))
        self.max_abs = max(self.max_abs, largest)
        self.squares += float(_sum_of_squares(differences))


def _sum_of_squares(values: np.ndarray) -> np.ndarray:
    """Along the last axis. Short float32 sums are added in float64, as one long one can be several percent low."""
    count = values.shape[-1] // _SUM_LENGTH
    rows = values[..., : count * _SUM_LENGTH].reshape(*values.shape[:-1], count, _SUM_LENGTH)
    rest = values[..., count * _SUM_LENGTH :]
    return np.vecdot(rows, rows).sum(axis=-1, dtype=np.float64) + np.vecdot(rest, rest)


def total(changes: Iterable[Change]) -> Change:
    parts = list(changes)
    counts = (sum(map(attrgetter(name), parts)) for name in ("elements", "changed", "recast", "nonfinite", "inherited"))
    largest = max(map(attrgetter("max_abs"), parts), default=0.0)
    return Change(*counts, largest, sum(map(attrgetter("squares"), parts), 0.0))  # type: ignore[call-arg]


def compare(pairs: Sequence[tuple[TensorInfo, TensorInfo | None]], progress: Progress | None = None) -> list[Change]:
    """The change for each (new, old). Elements without an old value are only checked for NaN and infinity."""
    tasks: list[_Task] = []
    small: dict[tuple[object, ...], list[tuple[int, TensorInfo, TensorInfo]]] = defaultdict(list)
    for index, (new, old) in enumerate(pairs):
        if old and old.shape == new.shape and 0 < new.elements <= _SAMPLE and new.dtype in NAMES and old.dtype in NAMES:
            small[new.shape, new.dtype, old.dtype, id(new.file), id(old.file)].append((index, new, old))
            continue
        shared = 0 if old is None else min(new.elements, old.elements)
        for partner, begin, end in ((old, 0, shared), (None, shared, new.elements)):
            for start in range(begin, end, _PIECE):
                stop = min(start + _PIECE, end)
                tasks.append(_Task([index], stop - start, partial(_compare_large, new, partner, start, stop)))
    for group in small.values():
        size = group[0][1].elements
        rows = max(1, _BATCH // size)
        for start in range(0, len(group), rows):
            indices, news, olds = zip(*group[start : start + rows], strict=True)
            tasks.append(_Task(indices, size * len(indices), partial(_compare_small, news, olds)))
    results = in_threads(lambda task: task.run(), tasks, [task.elements for task in tasks], progress)
    changes: dict[int, Change] = {}
    for task, found in zip(tasks, results, strict=True):
        for index, change in zip(task.indices, found, strict=True):
            if changes.setdefault(index, change) is not change:
                changes[index].include(change)
    return [changes.get(index) or Change() for index in range(len(pairs))]


class _Task(NamedTuple):
    """One thread's piece of work. `run` returns a change for each of the pairs at `indices`."""

    indices: Sequence[int]
    elements: int
    run: Callable[[], list[Change]]


def _compare_large(new: TensorInfo, old: TensorInfo | None, start: int, stop: int) -> list[Change]:
    return [_compare_piece(new, old, start, stop)]


def _compare_small(news: Sequence[TensorInfo], olds: Sequence[TensorInfo]) -> list[Change]:
    """`_compare_piece` for many tensors of one size at once. One by one, numpy's call overhead would dominate."""
    new, old, size = news[0].dtype, olds[0].dtype, news[0].elements
    after_bits, before_bits = read_stacked(news), read_stacked(olds)
    after, before = decode(after_bits, new), decode(before_bits, old)
    differences, differs = after - before, after != before
    changed, largest = differs.sum(axis=1), np.abs(differences).max(axis=1)
    recast = (differs & (after == rounded(before, new))).sum(axis=1)
    for half in HALVES:
        recast = np.where((~differs | (after == rounded(rounded(before, half), new))).all(axis=1), changed, recast)
    # Sum the same elements as `_compare_piece` does, so that float32 rounds in the same way.
    summed = after_bits != before_bits if new == old else np.ones_like(differs)
    summed[summed.mean(axis=1) > _DENSE] = True
    counts, squares = summed.sum(axis=1), np.zeros(len(news))
    for count in set(counts.tolist()) - {0}:
        rows = counts == count
        squares[rows] = _sum_of_squares(differences[rows][summed[rows]].reshape(-1, count))
    columns = zip(changed.tolist(), recast.tolist(), largest.tolist(), squares.tolist(), strict=True)
    changes = [Change(size, n, n_recast, 0, 0, top, square) for n, n_recast, top, square in columns]
    in_range = (largest == 0) | ((largest > _MIN_SQUARABLE) & (largest < _MAX_SQUARABLE))
    for row in np.flatnonzero(~in_range).tolist():  # includes NaN and infinity
        changes[row] = _compare_piece(news[row], olds[row], 0, size)
    return changes


def _compare_piece(new: TensorInfo, old: TensorInfo | None, start: int, stop: int) -> Change:
    if old is None:
        nonfinite = sum(count_nonfinite(bits, new.dtype) for bits in blocks(new, start, stop, "new"))
        return Change(stop - start, nonfinite=nonfinite)
    accumulator = _Accumulator(new.dtype, old.dtype, stop - start)
    for after, before in zip(blocks(new, start, stop, "new"), blocks(old, start, stop, "old"), strict=True):
        accumulator.feed(after, before)
    return accumulator.result()


class _Accumulator:
    """Accumulates a `Change` block by block. It compares raw bits first, and decodes only elements that differ."""

    def __init__(self, new: str, old: str, elements: int) -> None:
        self.new, self.old = new, old
        self.change = Change(elements)
        self.pending: list[tuple[np.ndarray, np.ndarray]] = []
        self.pending_size = 0
        plain = is_plain_float(new) and is_plain_float(old)
        self.narrowed = plain and new != old and BITS[new] <= BITS[old]
        # The dtypes through which the model may have been cast between loading and saving.
        self.casts = [dtype for dtype in HALVES if plain and dtype != old]

    def feed(self, after: np.ndarray, before: np.ndarray) -> None:
        if nonfinite := count_nonfinite(after, self.new):
            self._feed_nonfinite(decode(after, self.new), decode(before, self.old), nonfinite)
            return
        positions = _sparse_differences(after, before) if self.new == self.old else None
        if positions is None:
            for start in range(0, after.size, _BATCH):
                self._add_bits(after[start : start + _BATCH], before[start : start + _BATCH])
        elif positions.size:
            self.pending.append((after.take(positions, mode="clip"), before.take(positions, mode="clip")))
            self.pending_size += positions.size
            if self.pending_size >= _BATCH:
                self._flush()

    def result(self) -> Change:
        self._flush()
        if self.casts:
            self.change.recast = self.change.changed
        return self.change

    def _feed_nonfinite(self, after: np.ndarray, before: np.ndarray, nonfinite: int) -> None:
        inherited = ~np.isfinite(after) & ((after == before) | (np.isnan(after) & np.isnan(before)))
        self.change.nonfinite += nonfinite
        self.change.inherited += int(np.count_nonzero(inherited))
        self._add(after[~inherited], before[~inherited])

    def _flush(self) -> None:
        if self.pending:
            after, before = (np.concatenate(side) for side in zip(*self.pending, strict=True))
            self.pending, self.pending_size = [], 0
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
        self.casts = [dtype for dtype in self.casts if self._explains(dtype, after, before)]

    def _explains(self, cast: str, after: np.ndarray, before: np.ndarray) -> bool:
        if after.size > _SAMPLE and not self._explains(cast, after[:_SAMPLE], before[:_SAMPLE]):
            return False
        differs = after != before
        return np.array_equal(after[differs], rounded(rounded(before[differs], cast), self.new))


def _sparse_differences(after: np.ndarray, before: np.ndarray) -> np.ndarray | None:
    """The indices at which the bits differ, or None if there are too many for selecting them to pay off."""
    differs = np.not_equal(after, before, out=scratch("differs", np.bool_, after.size))
    sample = np.count_nonzero(differs[:_SAMPLE]) / min(_SAMPLE, after.size)
    if sample > _DENSE:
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
