"""Finding the text columns whose content the trained columns leave out, such as Alpaca's `input`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expspec.sources.row_formats import TRAINED_ON
from expspec.sources.rows import Row

INPUT_COLUMNS = ("input", "context", "instruction", "passage", "system", "system_prompt")
"""Names that datasets give to a part of the prompt. In these, a text of any length counts."""

_FIRST_ROWS, _THEN_EVERY, _MOST_VALUES = 200, 100, 2000
_PROSE_WORDS = 4
_READ_BY_TRL = (*TRAINED_ON, "tools", "image", "images", "chat_template_kwargs")


class UnusedText:
    """Looks at a sample of the rows. A column is text if its values are sentences, and mostly distinct."""

    def __init__(self) -> None:
        self._rows = 0
        self._first: dict[str, tuple[Path, int]] = {}
        self._filled, self._left_out = Counter[str](), Counter[str]()
        self._values: dict[str, set[int]] = defaultdict(set)

    def add(self, row: Row, place: tuple[Path, int]) -> None:
        self._rows += 1
        if self._rows > _FIRST_ROWS and self._rows % _THEN_EVERY:
            return
        trained = " ".join(" ".join(_texts([row.get(name) for name in TRAINED_ON])).split())
        for name, value in row.items():
            words = value.split() if isinstance(value, str) and name not in _READ_BY_TRL else []
            if not words or self._filled[name] >= _MOST_VALUES:
                continue
            self._filled[name] += 1
            self._values[name].add(hash(value))
            if (name in INPUT_COLUMNS or len(words) >= _PROSE_WORDS) and " ".join(words) not in trained:
                self._left_out[name] += 1
                self._first.setdefault(name, place)

    def columns(self) -> dict[str, tuple[Path, int]]:
        """Each such column, with the first row that shows it."""
        return {
            name: place
            for name, place in self._first.items()
            if 2 * self._left_out[name] > self._filled[name]
            and (name in INPUT_COLUMNS or 2 * len(self._values[name]) > self._filled[name])
        }


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
