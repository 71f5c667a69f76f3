"""Reading a training log: trainer_state.json, a bare list, JSON Lines, CSV, or what a trainer printed."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from expspec.core.errors import RuleViolation
from expspec.core.rules import Rule
from expspec.core.text import LFS_POINTER, display_path, open_text
from expspec.verify.audit.entries import Entry, Log, entry_of, number

LOG_READABLE = Rule(
    "log-readable",
    reason="Weights can move without learning anything. Only the log shows whether the steps had a signal.",
    fix="Keep trainer_state.json beside the weights: it is in every checkpoint, and trainer.save_state() writes it.",
)

MAX_LOG_BYTES = 2 * 2**30

_JSON_START = re.compile(r'\{\s*["}]|\[\s*(\{\s*"|\])|[\[{]\s*$')
_PRINTED = re.compile(r"\{'[^{}]*\}")
_PRINTED_ITEM = re.compile(r"'([^']{1,200})': '?([^,'}]*)")
_HEAD = 2**16


def read_log(path: Path, until: int | None = None) -> Log:
    """The log, without the steps after `until` and those that a resume replayed. Raises `Refusal` if unreadable."""
    if path.stat().st_size > MAX_LOG_BYTES:
        raise _unreadable(path, f"is larger than the limit of {MAX_LOG_BYTES:,} bytes", "Audit a part of it.")
    log = Log(path)
    with open_text(path) as file:
        file.reconfigure(errors="replace")  # type: ignore[attr-defined]
        _collect(log, _entries(file, log), until)
    if not (log.entries or log.summary or "log_history" in log.state):
        raise _unreadable(path, "holds no training log")
    return log


def _unreadable(path: Path, fault: str, fix: str = LOG_READABLE.fix, line: int | None = None) -> RuleViolation:
    return RuleViolation(LOG_READABLE.fail(f"{path.name} {fault}.", file=display_path(path), line=line, fix=fix))


def _entries(file: TextIO, log: Log) -> Iterable[Entry]:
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


def _document(file: TextIO, log: Log) -> Iterable[Entry]:
    def shrink(values: dict[str, Any]) -> Any:
        return values if "log_history" in values else entry_of(values)

    try:
        document = json.loads(file.read(), object_hook=shrink)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            file.seek(0)
            return _lines(file, log)
        cut_short = "\n" not in error.doc[error.pos :].rstrip() and not error.doc[error.pos :].rstrip().endswith("}")
        fault = "is cut short" if cut_short else f"is not valid JSON: {error.msg.lower()}"
        raise _unreadable(log.path, fault, "Copy it again, or use an earlier checkpoint's.", error.lineno) from None
    except (ValueError, RecursionError):
        raise _unreadable(log.path, "holds JSON that is nested too deeply, or a number that is too long") from None
    if isinstance(document, dict):
        log.state, document = {**document, "log_history": None}, document["log_history"]
    return [item for item in (document if isinstance(document, list) else [document]) if isinstance(item, Entry)]


def _lines(file: TextIO, log: Log) -> Iterator[Entry]:
    """JSON Lines, or console output with the dictionaries that a trainer prints. A crash may tear the last line."""
    torn = None
    for line_number, line in enumerate(file, 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        if torn:
            log.damaged.append(torn)
        torn = None
        try:
            found = [json.loads(line)] if line.startswith(('{"', '{ "')) else _printed(line)
        except (ValueError, RecursionError):
            if line.endswith(("}", "},")):
                log.damaged.append(line_number)
            else:
                torn = line_number
            continue
        yield from (entry for values in found if "log_history" not in values and (entry := entry_of(values)))


def _printed(line: str) -> list[dict[str, str | None]]:
    return [
        {key: None if value == "None" else value for key, value in _PRINTED_ITEM.findall(text)}
        for text in _PRINTED.findall(line)
    ]


def _delimiter(line: str) -> str | None:
    """The separator with which the line is the header of a table of losses."""
    for delimiter in ",;\t":
        names = [name.strip('" \n') for name in line.split(delimiter)]
        if len(names) > 1 and (entry := entry_of(dict.fromkeys(names, 0.0))) and entry.loss is not None:
            return delimiter
    return None


def _table(file: TextIO, log: Log) -> Iterator[Entry]:
    lines = itertools.dropwhile(lambda line: not _delimiter(line), file)
    if (header := next(lines, None)) is None:
        return
    try:
        for row in csv.DictReader(itertools.chain([header], lines), delimiter=_delimiter(header) or ","):
            if entry := entry_of({key: value for key, value in row.items() if key and value and value.strip()}):
                yield entry
    except csv.Error as error:
        raise _unreadable(log.path, f"is not a valid table: {error}") from None


def _collect(log: Log, found: Iterable[Entry], until: int | None) -> None:
    entries = log.entries
    for entry in found:
        if until is not None and entry.step > until:
            continue
        log.planned = whole(entry.total) or log.planned
        if entry.runtime is not None:
            log.summary = entry
        elif entry.step < 0:
            if entry.is_training:
                log.numbered = False
                entry.step = entries[-1].step + 1 if entries else 1
                entries.append(entry)
        elif entries and entries[-1].step == entry.step:
            entries[-1].absorb(entry)
        elif entry.is_training or entry.has_rewards:
            entries.append(entry)
    log.entries = entries = _in_order([entry for entry in entries if entry.is_training])
    for before, entry in itertools.pairwise(entries):
        entry.span = entry.step - before.step
    if entries:
        interval = whole(log.state.get("logging_steps")) or (entries[1].span if len(entries) > 1 else entries[0].step)
        entries[0].span = max(1, min(entries[0].step, interval))
    last = max((entry.step for entry in (*entries[-1:], log.summary) if entry), default=0)
    log.steps = max(0, last, min(whole(log.state.get("global_step")) or 0, until or 2**53))
    log.planned = whole(log.state.get("max_steps")) or log.planned


def _in_order(entries: list[Entry]) -> list[Entry]:
    """Where the steps go back, a resume replayed them. A table sorted from last to first is turned round."""
    if len(entries) > 2 and all(a.step > b.step for a, b in itertools.pairwise(entries)):
        return entries[::-1]
    kept: list[Entry] = []
    for entry in entries:
        while kept and kept[-1].step >= entry.step:
            kept.pop()
        kept.append(entry)
    return kept


def whole(value: Any) -> int | None:
    """A logged count, where it is one and above zero."""
    value = number(value)
    return int(value) if value is not None and 1 <= value < 2**53 and value.is_integer() else None
