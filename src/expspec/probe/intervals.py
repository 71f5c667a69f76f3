"""What a sample of groups says about the groups that a run will sample."""

import itertools
import math

_TAIL = 0.025
_JEFFREYS_PRIOR = 0.5


def predicted_counts(with_signal: int, groups: int, coming: int) -> list[float]:
    """The probability that 0, 1, ... of `coming` new groups have signal: the beta-binomial posterior predictive."""
    hits, misses = with_signal + _JEFFREYS_PRIOR, groups - with_signal + _JEFFREYS_PRIOR

    def log_chance(count: int) -> float:
        log_ways = -math.log(coming + 1) - _log_beta(count + 1, coming - count + 1)
        return log_ways + _log_beta(count + hits, coming - count + misses) - _log_beta(hits, misses)

    return [math.exp(log_chance(count)) for count in range(coming + 1)]


def prediction_interval(with_signal: int, groups: int, coming: int) -> tuple[float, float]:
    """The 95% interval for the share with signal among `coming` new groups.

    It is wider than a confidence interval, since those groups are a small sample too.
    """
    at_most = list(itertools.accumulate(predicted_counts(with_signal, groups, coming)))
    low, high = (next(count for count, chance in enumerate(at_most) if chance >= p) for p in (_TAIL, 1 - _TAIL))
    return low / coming, high / coming


def missable_share(groups: int) -> float:
    """The share of groups with signal that gives a sample without any one time in twenty."""
    return float(1 - (2 * _TAIL) ** (1 / groups))


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
