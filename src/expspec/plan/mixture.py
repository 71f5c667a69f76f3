"""Which rows of each training dataset make up an epoch."""

import random
from collections.abc import Sequence

from expspec.spec.data import TrainingSource

_LARGEST_EPOCH = 10**15


def kept_count(part: TrainingSource, rows: int) -> int:
    """The rows that are left by `fraction`: the nearest whole number, and at least one."""
    return min(rows, max(1, int(rows * part.fraction + 0.5)))


def weighted_shares(parts: Sequence[TrainingSource]) -> list[float] | None:
    """Each part's share by `weight`; None unless all have one."""
    weights = [part.weight for part in parts if part.weight is not None]
    if len(weights) < len(parts):
        return None
    scaled = [weight / max(weights) for weight in weights]
    return [weight / sum(scaled) for weight in scaled]


def epoch_counts(parts: Sequence[TrainingSource], rows: Sequence[int]) -> list[int]:
    """Each dataset's rows in one epoch: the shortest epoch that matches the weights and uses every kept row."""
    kept = [kept_count(part, count) for part, count in zip(parts, rows, strict=True)]
    shares = weighted_shares(parts)
    if shares is None:
        return kept
    pairs = list(zip(kept, shares, strict=True))
    epoch = max(count / max(share, 1 / _LARGEST_EPOCH) for count, share in pairs)
    return [max(count, int(share * epoch + 0.5)) if count else 0 for count, share in pairs]


def kept_rows(part: TrainingSource, rows: int, seed: int) -> list[int]:
    """The numbers of the kept rows, in order. A smaller fraction keeps a subset of what a larger one keeps."""
    return list(range(rows)) if part.fraction == 1 else sorted(_shuffled(rows, seed)[: kept_count(part, rows)])


def epoch_order(kept: Sequence[int], counts: Sequence[int], seed: int) -> list[int]:
    """The order of one epoch, as indices into the concatenation of the datasets' kept rows.

    A dataset's rows are repeated equally often, give or take one. The datasets are interleaved evenly, so that the
    proportions are right even if the trainer does not shuffle.
    """
    spread, start = [], 0
    for size, count in zip(kept, counts, strict=True):
        whole, rest = divmod(count, size or 1)
        indices = [*range(size)] * whole + sorted(_shuffled(size, seed)[:rest])
        spread += [((turn + 0.5) / count, start + place) for turn, place in enumerate(indices)]
        start += size
    return [place for _, place in sorted(spread)]


def _shuffled(rows: int, seed: int) -> list[int]:
    """A seeded permutation. It uses only `random()`, the one method that is stable across Python versions."""
    generator = random.Random(f"rows {seed} {rows}")
    return sorted(range(rows), key=lambda _: generator.random())
