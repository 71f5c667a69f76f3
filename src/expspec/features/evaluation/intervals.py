"""Means and paired differences of scores, with 95% intervals in closed form, so that `verify` needs no SciPy.

Rows of one group are not independent, so standard errors are clustered by group. A row without one is its own group.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

Z = NormalDist().inv_cdf(0.975)
FEWEST_FLIPS = 6
"""With fewer flips between right and wrong, even all in one direction is not significant at 5%."""


@dataclass(frozen=True)
class Estimate:
    """A mean of `items` scores with its interval, without the `left_out` empty ones. None means too few scores."""

    mean: float | None
    low: float | None
    high: float | None
    items: int
    left_out: int = 0

    @property
    def sign(self) -> int:
        """1 or -1 where the whole interval lies on that side of 0, else 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)

    def text(self, signed: bool = False) -> str:
        if self.mean is None:
            return "-"
        form = "+.3f" if signed else ".3f"
        interval = "" if self.low is None or self.high is None else f" [{self.low:{form}}, {self.high:{form}}]"
        return f"{self.mean:{form}}{interval}"


def squared_error(values: Sequence[float], groups: Sequence[Hashable]) -> tuple[float, int]:
    """The squared standard error of the mean, clustered by group, and its degrees of freedom."""
    mean, totals = fmean(values), defaultdict[Hashable, float](float)
    for value, group in zip(values, groups, strict=True):
        totals[group] += value - mean
    freedom = len(totals) - 1
    spread = math.fsum(total * total for total in totals.values()) / len(values) ** 2
    return (spread * len(totals) / freedom if freedom else 0.0), freedom


def is_binary(values: Sequence[float]) -> bool:
    return set(values) <= {0, 1}


def _shows_no_spread(mean: float, error: float, freedom: int) -> bool:
    """Whether a few groups have equal means. Student's interval would have no width, though that can be chance."""
    return freedom + 1 < FEWEST_FLIPS and math.sqrt(error) <= 1e-12 * abs(mean)


def mean_of(values: Sequence[float], groups: Sequence[Hashable], left_out: int = 0) -> Estimate:
    """The mean, with Wilson's interval for scores of 0 and 1, and Student's t interval for others."""
    if not values:
        return Estimate(None, None, None, 0, left_out)
    mean, (error, freedom) = fmean(values), squared_error(values, groups)
    if not freedom or (not is_binary(values) and _shows_no_spread(mean, error, freedom)):
        return Estimate(mean, None, None, len(values), left_out)
    if is_binary(values):
        size = float(freedom + 1)
        if size < len(values) and error:  # the effective sample size
            size = min(len(values), max(size, mean * (1 - mean) / error * (Z / student(freedom)) ** 2))
        return Estimate(mean, *wilson(mean, size), len(values), left_out)
    half = student(freedom) * math.sqrt(error)
    low, high = mean - half, mean + half
    if min(values) >= 0:
        low, high = max(low, 0.0), min(high, 1.0) if max(values) <= 1 else high
    return Estimate(mean, low, high, len(values), left_out)


def paired(after: Sequence[float], before: Sequence[float], groups: Sequence[Hashable], left_out: int = 0) -> Estimate:
    """The mean of after minus before, row by row."""
    changes = [new - old for new, old in zip(after, before, strict=True)]
    if not changes:
        return Estimate(None, None, None, 0, left_out)
    mean, (error, freedom) = fmean(changes), squared_error(changes, groups)
    if not freedom or (not is_binary([*after, *before]) and _shows_no_spread(mean, error, freedom)):
        return Estimate(mean, None, None, len(changes), left_out)
    half = student(freedom) * math.sqrt(error)
    if is_binary([*after, *before]):
        half = max(half, least_half_width(changes, groups))
        return Estimate(mean, max(mean - half, -1.0), min(mean + half, 1.0), len(changes), left_out)
    return Estimate(mean, mean - half, mean + half, len(changes), left_out)


def least_half_width(changes: Sequence[float], groups: Sequence[Hashable], z: float = Z) -> float:
    """The minimum half-width for binary scores, whose variance is unreliable when few rows change.

    It is Wilson's bound for a proportion with no observed case. If too few groups changed, the interval includes 0.
    """
    changed = {group for change, group in zip(changes, groups, strict=True) if change}
    unseen = z * z / (len(set(groups)) + z * z)
    return max(unseen, abs(fmean(changes))) if len(changed) < FEWEST_FLIPS else unseen


def wilson(share: float, size: float) -> tuple[float, float]:
    centre = (share + Z * Z / (2 * size)) / (1 + Z * Z / size)
    half = Z * math.sqrt(share * (1 - share) / size + Z * Z / (4 * size * size)) / (1 + Z * Z / size)
    return 0.0 if share == 0 else centre - half, 1.0 if share == 1 else centre + half


def student(freedom: int) -> float:
    """The 97.5% point of Student's t: tabled up to 4 degrees of freedom, then by the Cornish-Fisher series."""
    if freedom <= 4:
        return (12.7062, 4.3027, 3.1824, 2.7764)[freedom - 1]
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
        (79 * Z**9 + 776 * Z**7 + 1482 * Z**5 - 1920 * Z**3 - 945 * Z) / 92160,
    )
    return Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
