"""Logs with one entry on a line: JSON Lines, the dictionaries that a Trainer prints, and verl's `step:1 - …` lines."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from expspec.verify.logs.crashes import CrashFinder
from expspec.verify.logs.entries import Entry, LogFile, Start
from expspec.verify.steps.metrics import Row, is_training, number, parse_row

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMPY = re.compile(r"np\.(?:float|int)\d+\(([^()]*)\)")
_PRINTED = re.compile(r"\{'[^{}]*\}")
_PRINTED_ITEM = re.compile(r"'([^']{1,200})': '?([^,'}]*)")
_JSON_AFTER_TEXT = re.compile(r'\{"[^{}]*\}')
_VERL = re.compile(r"\bstep:\d+ - [^\s:]+:")
_BANNERS = ("***** Running training *****", "Unsloth - 2x faster free finetuning")
_NEW_BAR = re.compile(r"\| *0/\d+ \[00:00<\?")
# Redirected stdout is buffered and stderr is not, so this much of a process's output may follow its own traceback.
_STDOUT_BUFFER = 8192


def read_lines(lines: Iterable[str], log: LogFile, *, embedded: bool = False) -> Iterator[Entry]:
    """Read JSON Lines or console output. The lines of `embedded` output have no numbers in the log's file.

    An incomplete last line, as a crash leaves it, is not damage.
    """
    finder = CrashFinder()
    after_crash: list[Row] | None = None  # held back until it is clear whether a new launch printed them
    printed_since_crash, incomplete, is_json_lines = 0, None, None
    for line_number, raw in enumerate(lines, 1):
        if "\x1b" in raw or "\0" in raw:
            raw = _ESCAPE.sub("", raw).replace("\0", "")
        if not (line := raw.strip().lstrip("\ufeff")):
            continue
        if incomplete:
            log.damaged.append(incomplete)
        incomplete, is_json = None, line.startswith(('{"', '{ "'))
        if is_json_lines is None:
            is_json_lines = is_json and not embedded
        try:
            rows = [_row(json.loads(line))] if is_json else [_row(values) for values in _printed(line)]
        except (ValueError, RecursionError):
            # Console output may hold any text, such as a completion that is almost JSON.
            if is_json_lines or ('"loss":' in line and not embedded):
                if line.endswith(("}", "},")):
                    log.damaged.append(line_number)
                else:
                    incomplete = line_number
            continue
        if rows := [row for row in rows if row]:
            log.is_console |= not is_json
            finder.training_went_on()
            if after_crash is None:
                yield from rows
                continue
            after_crash += rows
            printed_since_crash += len(line)
            if printed_since_crash > _STDOUT_BUFFER:
                yield Start()
                yield from after_crash
                after_crash = None
        elif any(banner in line for banner in _BANNERS) or (after_crash is not None and _NEW_BAR.search(line)):
            yield from (*(after_crash or ()), Start())
            after_crash = None
        elif crash := finder.feed(raw, None if embedded else line_number):
            yield from (*(after_crash or ()), crash)
            after_crash, printed_since_crash = [], 0
    yield from after_crash or ()
    if crash := finder.at_end():
        yield crash


def _row(values: dict[str, Any]) -> Row:
    """A line's metrics. A row without a step keeps its epoch, which shows where a launch starts over."""
    if "log_history" in values:
        return Row()
    if type(values.get("data")) is dict:  # verl's file logger
        values = values | values["data"]
    row = parse_row(values)
    if "step" not in row and is_training(row) and (epoch := number(values.get("epoch"))) is not None:
        row["epoch"] = epoch
    return row


def _printed(line: str) -> Iterator[dict[str, Any]]:
    if "np." in line:
        line = _NUMPY.sub(r"\1", line)
    if "step:" in line and (start := _VERL.search(line)):
        items = (item.partition(":") for item in line[start.start() :].split(" - "))
        yield {key: value.strip().partition(" ")[0] for key, _, value in items}
    elif "{" in line:
        for text in _PRINTED.findall(line):
            yield {key: None if value == "None" else value for key, value in _PRINTED_ITEM.findall(text)}
        yield from (json.loads(text) for text in _JSON_AFTER_TEXT.findall(line) if '"loss":' in text)
