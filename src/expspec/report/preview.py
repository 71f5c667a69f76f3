"""Rendered rows as text for a terminal. Supervised tokens are in colour, and in brackets for output without colour."""

import itertools
import json
from collections.abc import Sequence
from typing import TextIO

from rich.text import Text

from expspec.core.jsonio import to_jsonable
from expspec.core.text import pluralize
from expspec.plan.rendering.preview import ShownRow
from expspec.report.text import make_console, safe

_OPEN, _CLOSE = "⟦", "⟧"
_LONGEST_VALUE = 200


def print_rows(rows: Sequence[ShownRow], file: TextIO) -> None:
    console = make_console(file)
    for row in rows:
        console.print(Text(safe(f"{row.file}:{row.line}  {_counts(row)}"), "bold"))
        console.print(_marked(row))
        if row.reward_inputs is not None:
            console.print(_reward_inputs(row))
        console.print()
    if any(any(row.rendered.supervised) for row in rows):
        console.print(Text.assemble((f"{_OPEN}Supervised tokens{_CLOSE}", "green"), " are in the loss.\n"))


def _counts(row: ShownRow) -> str:
    kept = len(row.rendered.ids)
    counts = pluralize(kept, "token") + (f" (truncated from {row.length:,})" if kept < row.length else "")
    return counts if row.reward_inputs is not None else f"{counts}, {sum(row.rendered.supervised):,} supervised"


def _marked(row: ShownRow) -> Text:
    text, tokens = Text(), zip(row.rendered.pieces, row.rendered.supervised, strict=True)
    for is_supervised, run in itertools.groupby(tokens, key=lambda token: token[1]):
        words = safe("".join(piece for piece, _ in run))
        text.append(f"{_OPEN}{words}{_CLOSE}" if is_supervised else words, "green" if is_supervised else None)
    return text


def _reward_inputs(row: ShownRow) -> Text:
    inputs = row.reward_inputs or {}
    text, width = Text("A reward gets lists of these, and of `completion_ids`:", "dim"), max(map(len, inputs))
    for name, value in inputs.items():
        shown = json.dumps(to_jsonable(value), ensure_ascii=False)
        shown = shown if len(shown) <= _LONGEST_VALUE else shown[: _LONGEST_VALUE - 1] + "…"
        text.append(safe(f"\n  {name:{width}}  {shown}"))
    return text
