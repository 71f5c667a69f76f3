"""Reading a training log: trainer_state.json, a JSON list, JSON Lines, CSV or console output."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from expspec.core.errors import RuleViolation
from expspec.core.rules import Rule
from expspec.core.text import LFS_POINTER, display_path, open_text
from expspec.record.series import Series
from expspec.verify.steps.metrics import MAX_STEP, Row, number, parse_row, positive_int, step_of
from expspec.weights.folder import read_json

LOG_READABLE = Rule(
    "log-readable",
    reason="Weights can move without learning anything. Only the log shows whether the steps had a signal.",
    fix="Keep trainer_state.json beside the weights: it is in every checkpoint, and trainer.save_state() writes it.",
)

MAX_LOG_BYTES = 2 * 2**30
# The default of transformers and of every trainer built on it.
DEFAULT_MAX_GRAD_NORM = 1.0

_JSON_START = re.compile(r'\{\s*["}]|\[\s*(\{\s*"|\])|[\[{]\s*$')
_PRINTED = re.compile(r"\{'[^{}]*\}")
_PRINTED_ITEM = re.compile(r"'([^']{1,200})': '?([^,'}]*)")
_HEAD = 2**16


@dataclass
class _LogFile:
    """What is found in a log besides its entries. `state` has the top-level keys of a trainer_state.json."""

    path: Path
    state: dict[str, Any] = field(default_factory=dict)
    damaged: list[int] = field(default_factory=list)


def read_log(path: Path, until: int | None = None) -> Series:
    """Read a log up to step `until`. A step that a resume repeated counts once. Raises `RuleViolation`."""
    if path.stat().st_size > MAX_LOG_BYTES:
        raise _unreadable(path, f"is larger than the limit of {MAX_LOG_BYTES:,} bytes", "Audit a part of it.")
    log = _LogFile(path)
    with open_text(path) as file:
        file.reconfigure(errors="replace")  # type: ignore[attr-defined]
        series = _series(log, _rows(file, log), until)
    if not (series.steps or series.summary or "log_history" in log.state):
        raise _unreadable(path, "contains no training log")
    return series


def _unreadable(path: Path, problem: str, fix: str = LOG_READABLE.fix, line: int | None = None) -> RuleViolation:
    return RuleViolation(LOG_READABLE.fail(f"{path.name} {problem}.", file=display_path(path), line=line, fix=fix))


def _rows(file: TextIO, log: _LogFile) -> Iterable[Row]:
    head = file.read(_HEAD).lstrip()
    file.seek(0)
    if head.startswith(LFS_POINTER.decode()):
        raise _unreadable(log.path, "is a Git LFS pointer, not the file itself", "Run `git lfs pull`.")
    if "\0" in head:
        raise _unreadable(log.path, "is not a text file")
    first = head.partition("\n")[0]
    is_json = _JSON_START.match(head) or (log.path.suffix.lower() == ".json" and "log_history" in head)
    if is_json and not _is_json_line(first):
        return _document(file, log)
    if log.path.suffix.lower() in (".csv", ".tsv") or (not first.startswith("{") and _delimiter(first)):
        return _table(file, log)
    return _lines(file, log)


def _is_json_line(line: str) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and "log_history" not in value


def _document(file: TextIO, log: _LogFile) -> Iterable[Row]:
    def parse_object(values: dict[str, Any]) -> Any:
        return values if "log_history" in values else parse_row(values)

    try:
        document = json.loads(file.read(), object_hook=parse_object)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            file.seek(0)
            return _lines(file, log)
        cut_short = "\n" not in error.doc[error.pos :].rstrip() and not error.doc[error.pos :].rstrip().endswith("}")
        problem = "is cut short" if cut_short else f"is not valid JSON: {error.msg.lower()}"
        raise _unreadable(log.path, problem, "Copy it again, or use an earlier checkpoint's.", error.lineno) from None
    except (ValueError, RecursionError):
        raise _unreadable(log.path, "contains JSON that is nested too deeply, or a number that is too long") from None
    if isinstance(document, dict) and not isinstance(document, Row):
        log.state, document = {**document, "log_history": None}, document["log_history"]
    return [item for item in (document if isinstance(document, list) else [document]) if isinstance(item, Row)]


def _lines(file: TextIO, log: _LogFile) -> Iterator[Row]:
    """Read JSON Lines or console output. An incomplete last line, as a crash leaves it, is not damage."""
    incomplete = None
    for line_number, line in enumerate(file, 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        if incomplete:
            log.damaged.append(incomplete)
        incomplete = None
        try:
            found = [json.loads(line)] if line.startswith(('{"', '{ "')) else _printed(line)
        except (ValueError, RecursionError):
            if line.endswith(("}", "},")):
                log.damaged.append(line_number)
            else:
                incomplete = line_number
            continue
        yield from (parse_row(values) for values in found if "log_history" not in values)


def _printed(line: str) -> list[dict[str, str | None]]:
    return [
        {key: None if value == "None" else value for key, value in _PRINTED_ITEM.findall(text)}
        for text in _PRINTED.findall(line)
    ]


def _delimiter(line: str) -> str | None:
    """The delimiter, if the line is a CSV header with a loss column."""
    for delimiter in ",;\t":
        names = [name.strip('" \n') for name in line.split(delimiter)]
        if len(names) > 1 and "loss" in parse_row(dict.fromkeys(names, 0.0)):
            return delimiter
    return None


def _table(file: TextIO, log: _LogFile) -> Iterator[Row]:
    lines = itertools.dropwhile(lambda line: not _delimiter(line), file)
    if (header := next(lines, None)) is None:
        return
    try:
        for row in csv.DictReader(itertools.chain([header], lines), delimiter=_delimiter(header) or ","):
            yield parse_row({key: value for key, value in row.items() if key and value and value.strip()})
    except csv.Error as error:
        raise _unreadable(log.path, f"is not a valid table: {error}") from None


def _series(log: _LogFile, found: Iterable[Row], until: int | None) -> Series:
    rows: list[Row] = []
    summary, planned, numbered = None, None, True
    for row in found:
        if until is not None and row.get("step", 0) > until:
            continue
        if "total" in row:
            planned = positive_int(row.pop("total")) or planned
        if row.pop("runtime", None) is not None:
            summary = step_of(row)
        elif "step" not in row:
            if _is_training(row):
                numbered = False
                row["step"] = rows[-1]["step"] + 1 if rows else 1
                rows.append(row)
        elif rows and rows[-1]["step"] == row["step"]:
            rows[-1].update(row)
        elif _is_training(row) or "reward_std" in row or "flat_groups" in row:
            rows.append(row)
    rows = _in_order([row for row in rows if _is_training(row)])
    spans = _spans([int(row["step"]) for row in rows], positive_int(log.state.get("logging_steps")))
    steps = tuple(map(step_of, rows, spans))
    last_logged = max((step.step for step in (*steps[-1:], summary) if step), default=0)
    global_step = min(positive_int(log.state.get("global_step")) or 0, until or MAX_STEP)
    return Series(
        log.path,
        steps,
        steps_taken=max(last_logged, global_step),
        planned_steps=positive_int(log.state.get("max_steps")) or planned,
        numbered=numbered,
        damaged_lines=tuple(log.damaged),
        summary=summary,
        max_grad_norm=_max_grad_norm(log.path),
        epochs=number(log.state.get("epoch")),
        save_steps=positive_int(log.state.get("save_steps")),
    )


def _is_training(row: Row) -> bool:
    return "loss" in row or "grad_norm" in row


def _spans(numbers: list[int], logging_steps: int | None) -> list[int]:
    """How many steps each entry covers. The first covers at most one logging interval, as a log may start late."""
    later = [after - before for before, after in itertools.pairwise(numbers)]
    first = [max(1, min(step, logging_steps or (later[0] if later else step))) for step in numbers[:1]]
    return first + later


def _in_order(rows: list[Row]) -> list[Row]:
    """Drop the steps that a resume repeated, and reverse a table that is sorted in descending order."""
    if len(rows) > 2 and all(a["step"] > b["step"] for a, b in itertools.pairwise(rows)):
        return rows[::-1]
    kept: list[Row] = []
    for row in rows:
        while kept and kept[-1]["step"] >= row["step"]:
            kept.pop()
        kept.append(row)
    return kept


def _max_grad_norm(log: Path) -> float:
    """The norm at which gradients were clipped. Only ms-swift stores it in a readable file."""
    with suppress(RuleViolation):
        if (norm := number(read_json(log.with_name("args.json")).get("max_grad_norm"))) is not None:
            return norm
    return DEFAULT_MAX_GRAD_NORM
