"""Reading rows from JSON Lines and JSON documents."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from expspec.sources.readers.files import Row, open_data_text, read_error, suffix_of

_DECODER = json.JSONDecoder()
_NOT_JSON = {("```",): "a Markdown fence", ("#", "//", "/*"): "a comment", ("'", "“"): 'quotes other than "'}
_NOT_BLANK = re.compile(r"\S")


def read_json(path: Path, encoding: str | None) -> Iterator[tuple[int, Row]]:
    """Read JSON Lines or a JSON document, detected from the content."""
    with open_data_text(path, encoding) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        head = list(itertools.islice(lines, 2))
        if not head or not _is_document(path, [line for _, line in head]):
            for number, line in itertools.chain(head, lines):
                yield number, _row(path, number, _parse(path, line.lstrip("\ufeff").rstrip(), number))
            return
    with open_data_text(path, encoding) as file:
        yield from _document(path, file.read())


def _is_document(path: Path, head: list[str]) -> bool:
    first = head[0].strip()
    if first.startswith("[") or first == "{":
        return True
    return suffix_of(path.name) == ".json" and not (first.endswith("}") and len(head) > 1)


def _document(path: Path, text: str) -> Iterator[tuple[int, Row]]:
    content = _parse(path, text, 1, _values)
    content = content[0] if len(content) == 1 else content
    if isinstance(content, dict):
        lists = [value for value in content.values() if isinstance(value, list)]
        if len(lists) == 1 and lists[0] and all(isinstance(row, dict) and "role" not in row for row in lists[0]):
            content = lists[0]
        else:
            content = [content]
    if not isinstance(content, list):
        raise read_error(path, 1, "The file holds no list of rows.", "Write a list of objects, or one object a line.")
    for number, row in enumerate(content, 1):
        yield number, _row(path, None, row, f"Item {number}")


def _values(text: str) -> list[Any]:
    """Parse concatenated JSON values, as `jq` writes them."""
    values, end = [], 0
    while start := _NOT_BLANK.search(text, end):
        value, end = _DECODER.raw_decode(text, start.start())
        values.append(value)
    return values


def _parse(path: Path, text: str, first_line: int, decode: Callable[[str], Any] = _DECODER.decode) -> Any:
    try:
        return decode(text)
    except json.JSONDecodeError as error:
        message = f"Not valid JSON: {_cause(text, error)}, column {error.colno}."
        raise read_error(path, first_line + error.lineno - 1, message) from None
    except (RecursionError, ValueError):
        raise read_error(
            path, first_line, "The JSON is nested too deeply, or contains a number that is too long."
        ) from None


def _cause(text: str, error: json.JSONDecodeError) -> str:
    """Describe a JSON syntax error, naming the common mistakes."""
    here, before = text[error.pos : error.pos + 8], text[max(0, error.pos - 200) : error.pos].rstrip()
    if (here.startswith(("}", "]")) and before.endswith(",")) or here.strip() == ",":
        return "a comma after the last item"
    return next((cause for start, cause in _NOT_JSON.items() if here.startswith(start)), error.msg)


def _row(path: Path, line: int | None, value: Any, what: str = "The line") -> Row:
    if not isinstance(value, dict):
        raise read_error(path, line, f"{what} is not a JSON object.", 'Write each row as `{"prompt": …}`.')
    return value
