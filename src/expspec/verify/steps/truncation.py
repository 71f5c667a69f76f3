"""Telling from a run's metrics whether the length limit cut its completions off."""

import math
from collections.abc import Sequence

FIX = (
    "Raise the completion length limit (`grpo.max_completion_tokens`, TRL's max_completion_length), and check that "
    "the model's end-of-turn token stops generation."
)
SHORT_COMPLETION = 16
"""Up to this many tokens, a limit is usually meant to cut off whatever follows a one-word answer."""

_NEARLY_ALL = 0.9
# A mean length that is exactly the same whole number three times is at a ceiling, unless the answers have a fixed form,
# which long ones do not. A mean within 1% of a power of two has come close to the usual ceilings.
_TIMES_AT_LIMIT = 3
_MIN_LIMIT = 64
_CLOSE = 0.99


def length_limit(mean_lengths: Sequence[float]) -> int | None:
    """The length limit, if the mean lengths reach it. Older logs show truncation in no other way."""
    longest = max(mean_lengths, default=0.0)
    if longest < _CLOSE * _MIN_LIMIT:
        return None
    if longest == int(longest) and mean_lengths.count(longest) >= _TIMES_AT_LIMIT:
        return int(longest)
    power: int = 2 ** (math.ceil(longest) - 1).bit_length()
    return power if power <= longest / _CLOSE else None


def explains_equal_rewards(truncated: float, length: float | None, reward: float | None) -> bool:
    """Whether truncation is the likely reason why all completions got the same reward."""
    if length is not None and length <= SHORT_COMPLETION:
        return truncated == 1 and (reward or 0) <= 0
    return truncated >= _NEARLY_ALL
