"""Reading per-item scores from an external harness or judge, as JSONL, JSON, CSV or Parquet."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.text import display_path, join_words
from expspec.features.evaluation.heldout import label_of, text_of
from expspec.features.evaluation.scores import Item, as_score
from expspec.sources.rows import Row, read_rows

_ID = ("id", "item", "task", "doc_id")
_EMPTY = ("", "-", "na", "n/a", "nan", "none", "null")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass
class Judgements:
    """One pass over the items. A file holds one for each `arm`, `seed`, `repeat`, `judge` and `hardware` in it."""

    arm: str | None
    seed: str | None
    repeat: str | None
    judge: str | None
    hardware: str | None
    items: list[Item] = field(default_factory=list)

    @property
    def declared(self) -> dict[str, str]:
        return {path: text for path, text in (("eval.judge", self.judge), ("eval.hardware", self.hardware)) if text}


def read_judgements(path: Path) -> list[Judgements]:
    if not path.is_file():
        raise ExpspecError(
            f"{display_path(path)} is not a file.", fix="Give a JSONL, JSON, CSV or Parquet file of scores."
        )
    try:
        rows = [(line, {name.strip().lower(): cell for name, cell in row.items()}) for line, row in read_rows(path)]
    except RuleViolation as error:
        raise ExpspecError(str(error), fix=error.fix, file=display_path(path), line=error.findings[0].line) from None
    columns = list(dict.fromkeys(name for _, row in rows for name in row))
    if "score" not in columns:
        message = f"The file has no column `score`; it has {join_words(columns, 'and') or 'no rows'}."
        raise ExpspecError(message, fix="Write one row per item, with `id` and `score`.", file=display_path(path))
    key = next((name for name in _ID if name in columns), None)
    passes: dict[Sequence[str | None], Judgements] = {}
    lines: dict[tuple[Any, ...], int] = {}
    for line, row in rows:
        labels = tuple(label_of(row.get(name)) for name in ("arm", "seed", "repeat", "judge", "hardware"))
        items = passes.setdefault(labels, Judgements(*labels)).items  # type: ignore[arg-type]
        name = label_of(row.get(key)) if key else str(len(items) + 1)
        if name is None:
            raise ExpspecError(f"This row has no `{key}`.", fix="Name each item.", file=display_path(path), line=line)
        if (labels, name) in lines:
            message = f"Item {name} already has a score, on line {lines[labels, name]}."
            fix = "Remove one, or number the passes in a column `repeat`."
            raise ExpspecError(message, fix=fix, file=display_path(path), line=line)
        lines[labels, name] = line
        category, group = (label_of(row.get(column)) for column in ("category", "group"))
        items.append(Item(name, _score(row, path, line), category, group, text_of(row.get("completion")) or None))
    return list(passes.values())


def _score(row: Row, path: Path, line: int) -> float | None:
    cell = row.get("score")
    if isinstance(cell, str):
        text = unicodedata.normalize("NFKC", cell).strip().lower().replace("−", "-")
        if _THOUSANDS.fullmatch(text):
            message = f"The score {text!r} is ambiguous: its comma may mark thousands or decimals."
            raise ExpspecError(
                message, fix="Remove the comma, or use a decimal point.", file=display_path(path), line=line
            )
        cell = None if text in _EMPTY else {"true": 1, "false": 0}.get(text, text.replace(",", "."))
    try:
        score = math.nan if cell is None else float(cell)
    except (TypeError, ValueError, OverflowError):
        score = math.inf
    if abs(score) > 1e100:
        fix = "Write a number with a decimal point, or leave the cell empty where the judge gave no answer."
        raise ExpspecError(
            f"The score {str(row['score'])[:40]!r} is not a usable number.", fix=fix, file=display_path(path), line=line
        )
    return as_score(score)
