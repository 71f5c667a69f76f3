"""The log of a Kaggle notebook: a JSON list of the pieces written to stdout and stderr."""

import json
import re
from collections.abc import Iterator

from expspec.verify.logs.console import read_lines
from expspec.verify.logs.entries import Entry, LogFile

_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
_PIECE = re.compile(rf'\{{(?:\s*"\w+"\s*:\s*(?:{_STRING}|[\w.+-]+)\s*,?)+\}}')
_START = re.compile(r'\[?\s*\{\s*"(stream_name|time|data)"')


def is_kaggle_log(head: str) -> bool:
    return bool(_START.match(head)) and '"stream_name"' in head


def read_kaggle_log(text: str, log: LogFile) -> Iterator[Entry]:
    """Read the console output. The pieces are found one by one, because a log that is still written has no end."""
    previous = None
    for entry in read_lines(_lines(text), log, embedded=True):
        # Kaggle often stores a line twice.
        current = repr(entry)
        if current != previous:
            yield entry
        previous = current


def _lines(text: str) -> Iterator[str]:
    unfinished: dict[str, str] = {}
    for match in _PIECE.finditer(text):
        try:
            piece = json.loads(match[0])
            stream, data = str(piece.get("stream_name")), str(piece["data"])
        except (ValueError, KeyError):
            continue
        *lines, unfinished[stream] = re.split(r"[\r\n]", unfinished.get(stream, "") + data)
        yield from lines
    yield from unfinished.values()
