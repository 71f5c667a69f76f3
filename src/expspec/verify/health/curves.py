"""One metric over a run's steps, and the statistics that the health rules share."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from statistics import median

from expspec.record.series import Series, SeriesStep
from expspec.verify.steps.statistics import window_width

# A few batches can show anything. A rule needs this many logged values, or fewer that are means over this many steps.
MIN_VALUES = 10
MIN_STEPS = 20

# An event has stopped if, at its earlier rate, so long a pause comes once in 10,000 runs. Stray events in up to 1 step
# in 20 do not revive it, and 3 events are the fewest that show a rate.
_CHANCE_OF_PAUSE = 1e-4
_STRAY_SHARE = 0.05
_MIN_EVENTS = 3

# A level that was too high has recovered if it ends below its limit by a fall that noise is unlikely to explain.
_RECOVERY_IN_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Curve:
    """A metric's values, and the log entries that they come from."""

    entries: Sequence[SeriesStep]
    values: Sequence[float]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, part: slice) -> "Curve":
        return Curve(self.entries[part], self.values[part])

    @property
    def steps(self) -> tuple[int, int]:
        """The first and the last step that the values cover."""
        first, last = self.entries[0], self.entries[-1]
        return max(0, first.step - first.span + 1), last.step

    @property
    def is_long(self) -> bool:
        """Whether there is enough of it to judge."""
        return len(self) >= MIN_VALUES or (len(self) > 1 and sum(entry.span for entry in self.entries) >= MIN_STEPS)

    @cached_property
    def mean(self) -> float:
        return sum(self.values) / len(self)

    @cached_property
    def median(self) -> float:
        return median(self.values)

    @cached_property
    def start(self) -> "Curve":
        return self[: window_width(self.values)]

    @cached_property
    def end(self) -> "Curve":
        return self[-window_width(self.values) :]

    @cached_property
    def second_half(self) -> "Curve":
        return self[len(self) // 2 :]

    @cached_property
    def windows(self) -> list["Curve"]:
        """Consecutive stretches as long as `start` and `end`, including both."""
        width = window_width(self.values)
        return [*(self[first : first + width] for first in range(0, len(self) - width, width)), self.end]

    def standard_errors(self, high: "Curve", low: "Curve") -> float:
        """How far one window's mean is above another's, in units of what the step-to-step noise would cause."""
        changes = [after - before for before, after in itertools.pairwise(self.values)]
        variance = sum(change * change for change in changes) / (2 * len(changes))
        error = math.sqrt(variance / len(high) + variance / len(low))
        return (high.mean - low.mean) / error if error else 0.0

    def still_above(self, limit: float, *shorter: "Curve") -> "Curve | None":
        """The whole curve, its second half or a `shorter` part, if its mean reaches `limit` and has not recovered."""
        high = next((part for part in (self, self.second_half, *shorter) if part.mean >= limit), None)
        if high is None or self.end.mean >= limit:
            return high
        return None if self.standard_errors(high, self.end) > _RECOVERY_IN_STANDARD_ERRORS else high

    def after_last(self, events: Sequence[bool]) -> "Curve | None":
        """The final stretch in which an event, marked for each value, has stopped happening. None if it goes on."""
        # The tail is the suffix with the best score, where an event cancels the quiet steps that may surround it.
        penalty = 1 / _STRAY_SHARE - 1
        scores = list(itertools.accumulate((-penalty if event else 1.0 for event in reversed(events)), initial=0.0))
        length = scores.index(max(scores))
        first = len(events) - length
        earlier = sum(events[:first])
        rate, tail = earlier / (first + 1), self[first:]
        has_stopped = earlier >= _MIN_EVENTS and (1 - rate) ** length < _CHANCE_OF_PAUSE and tail.is_long
        return tail if has_stopped else None


class Curves:
    """The curves of a series. `curves["kl"]` has the finite values of that field of `SeriesStep`.

    With `is_sample`, each entry is one group from the same weights, as in a probe. Their order then means nothing, so
    the rules judge levels, and no trend.
    """

    def __init__(self, series: Series, *, is_sample: bool = False) -> None:
        self.series, self.is_sample = series, is_sample
        self.entry_noun = "groups" if is_sample else "batches"
        self._by_field: dict[str, Curve] = {}

    def __getitem__(self, field: str) -> Curve:
        if field not in self._by_field:
            self._by_field[field] = finite_curve(self.series.steps, attrgetter(field))
        return self._by_field[field]

    def still_above(self, curve: Curve, limit: float, *shorter: Curve) -> Curve | None:
        if self.is_sample:
            return curve if curve.mean >= limit else None
        return curve.still_above(limit, *shorter)

    def after_last(self, curve: Curve, events: Sequence[bool]) -> Curve | None:
        return None if self.is_sample else curve.after_last(events)

    def during(self, curve: Curve) -> str:
        """The curve's steps in words, such as 'steps 21 to 40'."""
        if self.is_sample:
            return "the sample"
        first, last = curve.steps
        noun = "step" if self.series.numbered else "logged step"
        return f"{noun} {last:,}" if first == last else f"{noun}s {first:,} to {last:,}"


def finite_curve(entries: Iterable[SeriesStep], read: Callable[[SeriesStep], float | None]) -> Curve:
    kept = [entry for entry in entries if (value := read(entry)) is not None and math.isfinite(value)]
    return Curve(kept, list(map(read, kept)))  # type: ignore[arg-type]
