"""Ranking arms by the confidence intervals of their paired differences.

A difference has two sources of variance: the sample of items, and the seed. Each is scaled by Student's t at its own
degrees of freedom before they are added, since Welch's single t is too narrow with few seeds. With the Bonferroni
correction, arms that do not differ are ranked in at most `ALPHA` of studies.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from expspec.core.extras import require_extra
from expspec.features.evaluation.intervals import Estimate, is_binary, least_half_width, squared_error
from expspec.features.evaluation.scores import Item
from expspec.features.evaluation.summaries import group_of

ALPHA = 0.05
ROUNDING = 1e-12
Replicates = Sequence[Sequence[Item]]


@dataclass(frozen=True)
class Pair:
    """How much better `ahead` scores than `behind`, over the items that every replicate of both has a score for."""

    ahead: str
    behind: str
    difference: Estimate

    @property
    def resolved(self) -> bool:
        return self.difference.sign > 0


@dataclass(frozen=True)
class Ranking:
    """All pairs of arms. `noise` is the standard deviation between replicates, and a `winner` beats every other arm."""

    pairs: Sequence[Pair]
    noise: float | None
    winner: str | None


def rank(arms: Mapping[str, Replicates], lower_is_better: bool = False) -> Ranking:
    spreads = [
        spread for replicates in arms.values() if (spread := _seed_variance(replicates, _shared_ids(replicates)))
    ]
    freedom = sum(degrees_of_freedom for _, degrees_of_freedom in spreads)
    pooled = (
        (sum(spread * degrees_of_freedom for spread, degrees_of_freedom in spreads) / freedom, freedom)
        if freedom
        else None
    )
    names = list(itertools.combinations(arms, 2))
    pairs = []
    for first, second in names:
        ids = _shared_ids([*arms[first], *arms[second]])
        lead = sum(_item_means(arms[first], ids)) - sum(_item_means(arms[second], ids))
        high, low = (first, second) if lead >= 0 else (second, first)
        difference = _difference(arms[high], arms[low], ids, pooled, ALPHA / len(names))
        pairs.append(Pair(low, high, difference) if lower_is_better else Pair(high, low, difference))
    wins = [pair.ahead for pair in pairs if pair.resolved]
    winner = next((name for name in wins if wins.count(name) == len(arms) - 1), None)
    return Ranking(pairs, math.sqrt(pooled[0]) if pooled else None, winner)


def _difference(
    high: Replicates, low: Replicates, ids: list[str], pooled: tuple[float, int] | None, alpha: float
) -> Estimate:
    left_out = len({item.id for items in (*high, *low) for item in items}) - len(ids)
    if not ids:
        return Estimate(None, None, None, 0, left_out)
    group = {item.id: group_of(item) for item in high[0]}
    groups = [group[name] for name in ids]
    changes = [a - b for a, b in zip(_item_means(high, ids), _item_means(low, ids), strict=True)]
    mean, (error, freedom) = fmean(changes), squared_error(changes, groups)
    if not freedom:
        return Estimate(mean, None, None, len(ids), left_out)
    parts = [(error, freedom)]
    if pooled:  # use the pooled variance, or an arm's own if that is larger
        noises = (max(pooled[0], (_seed_variance(arm, ids) or pooled)[0]) / len(arm) for arm in (high, low))
        parts.append((sum(noises), pooled[1]))
    special = _scipy()
    half = math.sqrt(sum(float(special.stdtrit(degrees, 1 - alpha / 2)) ** 2 * part for part, degrees in parts))
    half = max(half, ROUNDING)
    if is_binary([item.score for items in (*high, *low) for item in items if item.score is not None]):
        half = max(half, least_half_width(changes, groups, float(special.ndtri(1 - alpha / 2))))
        return Estimate(mean, max(mean - half, -1.0), min(mean + half, 1.0), len(ids), left_out)
    return Estimate(mean, mean - half, mean + half, len(ids), left_out)


def _scores(items: Sequence[Item]) -> dict[str, float]:
    return {item.id: item.score for item in items if item.score is not None}


def _shared_ids(replicates: Replicates) -> list[str]:
    first, *rest = map(_scores, replicates)
    return [name for name in first if all(name in other for other in rest)]


def _item_means(replicates: Replicates, ids: list[str]) -> list[float]:
    tables = list(map(_scores, replicates))
    return [sum(table[name] for table in tables) / len(tables) for name in ids]


def _seed_variance(replicates: Replicates, ids: list[str]) -> tuple[float, int] | None:
    """The variance of the replicates' means, and its degrees of freedom."""
    if len(replicates) < 2 or not ids:
        return None
    means = [fmean(table[name] for name in ids) for table in map(_scores, replicates)]
    return variance(means), len(means) - 1


def _scipy() -> Any:
    """Import `scipy.special` for the t and normal quantiles. `scipy.stats` would take a second longer."""
    require_extra("stats", "Comparing scores", "scipy")
    from scipy import special

    return special
