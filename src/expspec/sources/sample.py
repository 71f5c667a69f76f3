"""The rows of a dataset that validation renders: one of each shape, a seeded sample, and the extremes."""

import heapq
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.sources.row_formats import TRAINED_ON, Message
from expspec.sources.row_store import Located, restored_rows, stored_lines

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
END_OF_REASONING = "</think>"
EMPTY_ANSWER = "assistant empty"

Turns = tuple[tuple[str, ...], ...]
"""For each trained column of a row: its name, then the `kind_of` each message."""

_SAMPLED_ROWS, _FEWEST_ROWS, _SAMPLED_BYTES = 500, 32, 1 << 19
_LONGEST_ROWS, _MOST_SHAPES, _REMEMBERED_SHAPES = 8, 1000, 10_000
_RENDERED = (*TRAINED_ON, "tools", "chat_template_kwargs", "labels", "completion_mask", "assistant_masks")
_GROUPS = ("shapes", "drawn", "extremes")


@dataclass
class RowSample:
    """`shapes` has the first row with each pair of adjacent kinds of message, and `drawn` is a uniform sample.

    `extremes` has the longest rows and prompts, the shortest, and the tokenized row with the highest id.
    `empty_answers` counts all rows that have one. `memo` holds what has been derived from these rows.
    """

    shapes: list[Located] = field(default_factory=list)
    drawn: list[Located] = field(default_factory=list)
    extremes: list[Located] = field(default_factory=list)
    empty_answers: int = 0
    first_empty_answer: tuple[Path, int] | None = None
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)

    def to_json(self, files: Sequence[Path]) -> dict[str, Any]:
        groups = {name: [line.decode() for line in stored_lines(getattr(self, name), files)] for name in _GROUPS}
        first = self.first_empty_answer
        return groups | {"empty_answers": self.empty_answers, "first_empty_answer": first and [str(first[0]), first[1]]}

    @classmethod
    def from_json(cls, found: dict[str, Any], files: Sequence[Path]) -> "RowSample":
        shapes, drawn, extremes = (list(restored_rows(map(str.encode, found[name]), files)) for name in _GROUPS)
        first = found["first_empty_answer"]
        return cls(shapes, drawn, extremes, found["empty_answers"], first and (Path(first[0]), first[1]))


def kind_of(message: Message) -> str:
    """A message's role, and whatever else a chat template may treat differently."""
    content, calls = message.get("content"), message.get("tool_calls")
    traits = [key for key in (*REASONING_KEYS, "tool_calls") if message.get(key)]
    if isinstance(content, list) and content:
        traits += sorted({f"{part.get('type') if isinstance(part, dict) else 'bare'} part" for part in content})
    elif content is None:
        traits.append("null")
    elif not isinstance(content, str):
        traits.append(type(content).__name__)
    elif not content.strip():
        traits.append("empty")
    elif END_OF_REASONING in content:
        traits.append(END_OF_REASONING)
    if isinstance(calls, list) and calls:
        functions = [call.get("function", call) for call in calls if isinstance(call, dict)]
        traits += sorted({type(f.get("arguments")).__name__ for f in functions if isinstance(f, dict)})
        traits += ["parallel"] * (len(calls) > 1)
    if message.get("weight") == 0:
        traits.append("untrained")
    return " ".join([str(message["role"]), *traits])


class Sampler:
    """Collects a `RowSample` during one pass. Most rows cost it a look-up and four comparisons."""

    def __init__(self) -> None:
        self._sample, self._rows = RowSample(), 0
        self._has_empty_answer: dict[Turns, bool] = {}
        self._pairs: set[tuple[str, ...]] = set()
        self._random, self._threshold, self._next_drawn = random.Random(0), 1.0, 1
        self._drawn: list[tuple[int, Located]] = []
        self._longest: list[tuple[int, int, Located]] = []
        self._longest_prompts: list[tuple[int, int, Located]] = []
        self._long = self._long_prompt = 0
        self._shortest: tuple[float, list[Located]] = (math.inf, [])
        self._highest: tuple[int, list[Located]] = (-1, [])

    def add(self, located: Located, turns: Turns, size: int, prompt_size: int) -> None:
        """`size` and `prompt_size` are in bytes."""
        self._rows += 1
        is_empty = self._has_empty_answer.get(turns)
        if is_empty is None:
            is_empty = self._add_shape(located, turns)
        if is_empty:
            self._sample.empty_answers += 1
            self._sample.first_empty_answer = self._sample.first_empty_answer or located[:2]
        if self._rows == self._next_drawn:
            self._draw(located, size)
        if size > self._long:
            self._long = self._add_long(self._longest, located, size)
        if prompt_size > self._long_prompt:
            self._long_prompt = self._add_long(self._longest_prompts, located, prompt_size)
        if (prompt_size or size) < self._shortest[0]:
            self._shortest = (prompt_size or size, [located])

    def add_token_ids(self, located: Located, ids: Any) -> None:
        if isinstance(ids, list) and set(map(type, ids)) == {int} and max(ids) > self._highest[0]:
            self._highest = (max(ids), [located])

    def result(self) -> RowSample:
        """Of long rows fewer are drawn, so that tokenizing them stays quick."""
        self._random.shuffle(self._drawn)
        within = sum(total <= _SAMPLED_BYTES for total in itertools.accumulate(size for size, _ in self._drawn))
        drawn = [located for _, located in self._drawn[: max(within, _FEWEST_ROWS)]]
        self._sample.drawn = [_slim(located) for located in sorted(drawn, key=lambda located: located[:2])]
        longest = [located for *_, located in (*self._longest, *self._longest_prompts)]
        self._sample.extremes = [_slim(located) for located in (*longest, *self._shortest[1], *self._highest[1])]
        return self._sample

    def _add_shape(self, located: Located, turns: Turns) -> bool:
        """Keep the row if it has a new pair of adjacent messages. Returns whether it has an empty answer."""
        options = " ".join(column[0] for column in turns)
        pairs = {(options, column[0], *pair) for column in turns for pair in itertools.pairwise((*column, "end"))}
        if not pairs <= self._pairs and len(self._sample.shapes) < _MOST_SHAPES:
            self._pairs |= pairs
            self._sample.shapes.append(_slim(located))
        answers = (kind for column in turns if column[0] != "prompt" for kind in column)
        is_empty = not {EMPTY_ANSWER, "assistant null"}.isdisjoint(answers)
        if len(self._has_empty_answer) < _REMEMBERED_SHAPES:
            self._has_empty_answer[turns] = is_empty
        return is_empty

    def _draw(self, located: Located, size: int) -> None:
        """Reservoir sampling that computes how many rows to skip (Li's algorithm L)."""
        if len(self._drawn) < _SAMPLED_ROWS:
            self._drawn.append((size, located))
        else:
            self._drawn[self._random.randrange(_SAMPLED_ROWS)] = (size, located)
        self._next_drawn += 1
        if len(self._drawn) == _SAMPLED_ROWS:
            self._threshold *= (1 - self._random.random()) ** (1 / _SAMPLED_ROWS)
            self._next_drawn += int(math.log(1 - self._random.random()) / math.log1p(-self._threshold))

    def _add_long(self, heap: list[tuple[int, int, Located]], located: Located, size: int) -> int:
        """Returns the size that the next row must exceed."""
        push = heapq.heappush if len(heap) < _LONGEST_ROWS else heapq.heapreplace
        push(heap, (size, -self._rows, located))
        return heap[0][0] if len(heap) == _LONGEST_ROWS else 0


def _slim(located: Located) -> Located:
    file, line, row = located
    return file, line, {name: value for name, value in row.items() if name in _RENDERED}
