"""Split expressions as `datasets` reads them, such as `train[:50%]` or `train[100:]+test`."""

import re
from typing import NamedTuple

_BOUND = r"(?:(-?\d[\d_]*)(%?))?"
_SLICE = re.compile(rf"([^\[\]+]+?)(?:\[{_BOUND}:{_BOUND}\](?:\((closest|pct1_dropremainder)\))?)?")


class Slice(NamedTuple):
    """Some rows of one split. `name` is None for the default split."""

    name: str | None
    start: int | None = None
    stop: int | None = None
    in_percent: bool = False
    drops_remainder: bool = False

    def rows(self, count: int) -> range:
        """The numbers of the chosen rows, in a split of `count` rows."""
        start, stop = (self._row(bound, count) for bound in (self.start, self.stop))
        return range(count)[start:stop]

    def _row(self, bound: int | None, count: int) -> int | None:
        if bound is None or not self.in_percent:
            return bound
        return bound * (count // 100) if self.drops_remainder else round(bound * count / 100)


def parse_split(split: str | None) -> list[Slice]:
    """The parts of a split expression. Raises ValueError if it is malformed."""
    if not split:
        return [Slice(None)]
    slices = []
    for part in split.split("+"):
        match = _SLICE.fullmatch(part.strip())
        if match is None:
            raise ValueError("must be a split's name or a slice, such as `train[:1000]`, `train[90%:]` or `train+test`")
        name, start, start_unit, stop, stop_unit, rounding = match.groups()
        bounds = [None if bound is None else int(bound.replace("_", "")) for bound in (start, stop)]
        in_percent = bool(start_unit or stop_unit)
        if in_percent and any(abs(bound or 0) > 100 for bound in bounds):
            raise ValueError("must have percentages between -100% and 100%")
        slices.append(Slice(name, bounds[0], bounds[1], in_percent, rounding == "pct1_dropremainder"))
    return slices


def checked_split(split: str) -> str:
    parse_split(split)
    return split
