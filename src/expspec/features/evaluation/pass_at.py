"""pass@k: the chance that at least one of k answers to a row is right."""

import math
from collections.abc import Sequence
from dataclasses import replace

from expspec.features.evaluation.scores import Item

_ROUNDING = 1e-9
"""A weighted sum of rewards can miss the passing score by a rounding error."""


def pass_at(k: int, answers: int, right: int) -> float | None:
    """The unbiased estimate: the share of all sets of k of the answers that contain a right one."""
    return 1 - math.comb(answers - right, k) / math.comb(answers, k) if answers >= k else None


def passing(items: Sequence[Item], k: int, pass_score: float, lower_is_better: bool) -> list[Item]:
    """The items, with pass@k as their score. An answer without a score is left out, as if it had not been sampled."""
    sign, estimates = -1 if lower_is_better else 1, []
    for item in items:
        scores = [score for score in item.samples or [item.score] if score is not None]
        right = sum(sign * (score - pass_score) >= -_ROUNDING for score in scores)
        estimates.append(replace(item, score=pass_at(k, len(scores), right)))
    return estimates


def repeats_as_samples(passes: Sequence[Sequence[Item]]) -> list[Item]:
    """Each item once, with its score in each pass of another program as one of its samples."""
    by_id: dict[str, list[Item]] = {}
    for item in (item for items in passes for item in items):
        by_id.setdefault(item.id, []).append(item)
    return [replace(same[0], samples=[item.score for item in same]) for same in by_id.values()]
