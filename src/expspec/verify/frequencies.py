"""A statistical test of whether observed counts fit their stated probabilities."""

import math
from collections import Counter
from collections.abc import Mapping

FALSE_ALARMS = 1e-7
"""An upper bound on the false positive rate of one call of `unlikely`, for any number of trials."""

_LOG_ODDS_SHIFTS = [sign * 2.0 ** (power / 2) for sign in (1, -1) for power in range(-14, 9)]


def unlikely(trials: Mapping[float, int], hits: int, *, tests: int = 1) -> bool:
    """Test whether `hits` is implausible. `trials` maps each success probability to its number of trials.

    `tests` is the number of such calls, for a Bonferroni correction.

    The statistic is the mean of the likelihood ratios of alternatives whose log-odds are shifted by a fixed amount.
    Its expectation is at most 1, even where a trial's chance depends on earlier outcomes, or rows are drawn without
    replacement. So by Markov's inequality it reaches 1/α with probability at most α: no approximation is involved.
    """
    possible, certain = (sum(n for chance, n in trials.items() if holds(chance)) for holds in (bool, _is_certain))
    if not certain <= hits <= possible:
        return True
    ratios = [
        shift * hits - sum(n * math.log1p(chance * math.expm1(shift)) for chance, n in trials.items())
        for shift in _LOG_ODDS_SHIFTS
    ]
    highest = max(ratios)
    mean = highest + math.log(sum(math.exp(ratio - highest) for ratio in ratios) / len(ratios))
    return mean >= math.log(tests / FALSE_ALARMS)


def off_target(shares: Mapping[str, float], observed: Counter[str]) -> list[str]:
    """The names whose counts do not fit their shares, largest deviation first."""
    total, names = observed.total(), [*dict.fromkeys([*shares, *observed])]
    found = [name for name in names if unlikely({shares.get(name, 0.0): total}, observed[name], tests=len(names))]
    return sorted(found, key=lambda name: -abs(observed[name] - shares.get(name, 0.0) * total))


def _is_certain(chance: float) -> bool:
    return chance >= 1
