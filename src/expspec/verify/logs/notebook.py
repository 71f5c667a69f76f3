"""The outputs of a Jupyter notebook: printed text, the Trainer's progress table, and errors."""

import json
import re
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import Any, TextIO

from expspec.verify.logs.console import read_lines
from expspec.verify.logs.documents import invalid_json, load_json
from expspec.verify.logs.entries import Crash, Entry, LogFile, Start, unreadable
from expspec.verify.steps.metrics import Row, is_training, parse_row

_TRAINER = re.compile(r"^[^#\n]*?\b(\w+)Trainer\(", re.MULTILINE)
_TRAINED_ON_REWARDS = ("GRPO", "RLOO")
_TRAINING_LOSS, _VALIDATION_LOSS = "Training Loss", "Validation Loss"


def read_notebook(file: TextIO, log: LogFile) -> list[Entry]:
    """Read each cell that trained as one launch."""
    try:
        notebook = load_json(file, log)
    except json.JSONDecodeError as error:
        raise invalid_json(error, log, "Save or download the notebook again.") from None
    log.is_console = True
    entries: list[Entry] = []
    trainer, lacks_rewards = "", False
    for cell in _objects(notebook, "cells"):
        if cell.get("cell_type") == "code":
            trainer = [trainer, *_TRAINER.findall(_text(cell.get("source")))][-1]
        found = _read_cell(_objects(cell, "outputs"), log)
        if rows := _training_rows(found):
            entries += [Start(), *found]
            has_evidence = any("reward" in row or "grad_norm" in row for row in rows)
            lacks_rewards = trainer.endswith(_TRAINED_ON_REWARDS) and not has_evidence
    if not entries:
        fix = "Save the notebook with the output of the cell that trains, or audit the run's trainer_state.json."
        raise unreadable(log.path, "contains no training log", fix)
    if lacks_rewards:
        problem = f"shows only the loss of its {trainer}Trainer, which is near 0 whether or not the model learns"
        raise unreadable(log.path, problem, "Audit the run's trainer_state.json, which has the rewards.")
    return entries


def _read_cell(outputs: list[dict[str, Any]], log: LogFile) -> list[Entry]:
    lines: list[str] = []
    for stream in ("stdout", "stderr"):
        text = "".join(_text(output.get("text")) for output in outputs if output.get("name") == stream)
        lines += re.split(r"[\r\n]", text)
    entries = list(read_lines(lines, log, embedded=True))
    # The Trainer's printed entries have more metrics than its table, but a user's own may have fewer.
    if not any("grad_norm" in row for row in _training_rows(entries)):
        tables = [entry for output in outputs for entry in _read_progress(output)]
        entries = tables if _training_rows(tables) else entries
    for output in outputs:
        if output.get("output_type") == "error":
            entries.append(Crash(f"{output.get('ename')}: {output.get('evalue') or ''}".removesuffix(": ")))
    return entries


def _read_progress(output: dict[str, Any]) -> Iterator[Entry]:
    data = output.get("data")
    html = _text(data.get("text/html")) if isinstance(data, dict) else ""
    if "<progress" not in html or _TRAINING_LOSS not in html:
        return
    table = _ProgressTable()
    table.feed(html)
    header, *rows = table.rows or [[]]
    if _VALIDATION_LOSS in header:
        # The other metrics of an evaluation follow, capitalised and without their `eval_` prefix.
        end = header.index(_VALIDATION_LOSS) + 1
        header[end:] = ["" if name[:1].isupper() else name for name in header[end:]]
    yield Start()
    for cells in rows:
        yield parse_row({"max_steps": table.planned, **dict(zip(header, cells, strict=False))})


class _ProgressTable(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[list[str]] = []
        self.planned: str | None = None
        self._in_cell = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "progress" and not self.rows:
            self.planned = dict(attrs).get("max")
        elif tag == "tr":
            self.rows.append([])
        self._in_cell = tag in ("td", "th") and bool(self.rows)
        if self._in_cell:
            self.rows[-1].append("")

    def handle_endtag(self, tag: str) -> None:
        self._in_cell = False

    def handle_data(self, data: str) -> None:
        if self._in_cell:
            self.rows[-1][-1] += data


def _training_rows(entries: list[Entry]) -> list[Row]:
    return [entry for entry in entries if isinstance(entry, Row) and is_training(entry)]


def _objects(parent: Any, key: str) -> list[dict[str, Any]]:
    items = parent.get(key) if isinstance(parent, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _text(value: Any) -> str:
    """A notebook stores text as one string or as a list of lines."""
    return "".join(part for part in (value if isinstance(value, list) else [value]) if isinstance(part, str))
