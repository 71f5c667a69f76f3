"""`data.holdout`: choosing the training rows to hold out.

Rows are chosen by a hash of their question, so the choice depends on neither the seed nor the order of the rows, and
rows that ask the same question end up on the same side.
"""

import hashlib
import itertools
import unicodedata
from array import array
from collections.abc import Sequence
from typing import Any

from expspec.core.cache import remembered
from expspec.core.errors import RuleViolation
from expspec.core.jsonio import canonical
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.sources.rows import Row
from expspec.sources.selection import Selection

HOLDOUT_SPLITS = Rule(
    "holdout-splits",
    reason="`data.holdout` takes the held-out rows from the training data, in place of `data.eval`, and must leave "
    "rows on both sides.",
    fix="Give a share such as 0.05, or a count below the number of rows.",
)


def held_out_count(holdout: float, rows: int) -> int:
    """A share is rounded to the nearest row, and is at least one."""
    return int(holdout) if holdout >= 1 else max(1, int(rows * holdout + 0.5))


def choose_holdout(parts: Sequence[Selection], holdout: float, group: str | None) -> list[frozenset[int]]:
    """The numbers of the held-out rows in each dataset. Rows with one value in the `group` column stay together."""
    what = ["holdout", holdout, group, [part.identity for part in parts]]
    chosen = remembered(what, [file for part in parts for file in part.files], lambda: _chosen(parts, holdout, group))
    return [frozenset(numbers) for numbers in chosen]


def _chosen(parts: Sequence[Selection], holdout: float, group: str | None) -> list[list[int]]:
    import numpy as np

    keys, starts = array("Q"), [0]
    for part in parts:
        keys.extend(_hash(_question(row) if row.get(group or "") is None else row[group or ""]) for _, _, row in part)
        starts.append(len(keys))
    wanted = held_out_count(holdout, len(keys))
    if wanted >= len(keys):
        message = f"Holding out {pluralize(wanted, 'row')} of {len(keys):,} leaves none to train on."
        raise RuleViolation(HOLDOUT_SPLITS.fail(message, field="data.holdout"))
    values, sizes = np.unique(np.asarray(keys), return_counts=True)
    taken, room = [], wanted
    for value, size in zip(values, sizes, strict=True):
        if size <= room:
            taken.append(value)
            room -= int(size)
        if not room:
            break
    if group and not taken and len(values) > 1:
        taken.append(values[sizes.argmin()])
    if taken and (group or room <= wanted // 2):
        numbers = np.flatnonzero(np.isin(np.asarray(keys), np.array(taken))).tolist()
    else:  # a few questions make up the whole data, so each must be on both sides
        numbers = sorted(sorted(range(len(keys)), key=_hash)[:wanted])
    return [
        [number - start for number in numbers if start <= number < end] for start, end in itertools.pairwise(starts)
    ]


def _question(row: Row) -> Any:
    """What a row asks, without its system message and its answer.

    It must never change, and so shares no code with the overlap check: a stored spec has to hold out the same rows.
    """
    asked = row.get("prompt") or row.get("messages") or row.get("text")
    if asked is None:
        return row
    if isinstance(asked, list):
        turns = [turn for turn in asked if isinstance(turn, dict) and turn.get("role") != "system"]
        turns = turns[:-1] if len(turns) > 1 and turns[-1].get("role") == "assistant" else turns
        asked = " ".join(str(turn.get("content")) for turn in turns)
    text = " ".join(unicodedata.normalize("NFKC", str(asked)).casefold().split())
    images = row.get("images") or row.get("image")
    return [text, images] if images else text


def _hash(value: Any) -> int:
    text = value if isinstance(value, str) else canonical(value)
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())
