"""Logs that are one JSON document: trainer_state.json, or a bare list of entries."""

import json
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from expspec.core.errors import RuleViolation
from expspec.verify.logs.console import read_lines
from expspec.verify.logs.entries import Entry, LogFile, unreadable
from expspec.verify.steps.metrics import Row, parse_row


def is_json_line(line: str) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and "log_history" not in value


def read_document(file: TextIO, log: LogFile) -> Iterable[Entry]:
    def parse_object(values: dict[str, Any]) -> Any:
        return values if "log_history" in values else parse_row(values)

    try:
        document = load_json(file, log, parse_object)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise invalid_json(error, log, "Copy it again, or use an earlier checkpoint's.") from None
        file.seek(0)
        return read_lines(file, log)
    if isinstance(document, dict) and not isinstance(document, Row):
        log.state, document = {**document, "log_history": None}, document["log_history"]
    return [item for item in (document if isinstance(document, list) else [document]) if isinstance(item, Row)]


def load_json(file: TextIO, log: LogFile, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Raises `JSONDecodeError` for bad syntax, and `RuleViolation` for what Python's parser cannot hold."""
    try:
        return json.loads(file.read(), object_hook=object_hook)
    except json.JSONDecodeError:
        raise
    except (ValueError, RecursionError):
        raise unreadable(log.path, "contains JSON that is nested too deeply, or a number that is too long") from None


def invalid_json(error: json.JSONDecodeError, log: LogFile, fix: str) -> RuleViolation:
    rest = error.doc[error.pos :].rstrip()
    cut_short = "\n" not in rest and not rest.endswith("}")
    problem = "is cut short" if cut_short else f"is not valid JSON: {error.msg.lower()}"
    return unreadable(log.path, problem, fix, error.lineno)
