"""Reading rows from JSONL, JSON, CSV and Parquet files, for both validation and the job."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.jsonio import dumps
from expspec.core.text import LFS_POINTER, display_path, join_words, open_text, pluralize
from expspec.sources.rules import DATA_READS

Row = dict[str, Any]
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_DECODER = json.JSONDecoder()
_NOT_JSON = {("```",): "a Markdown fence", ("#", "//", "/*"): "a comment", ("'", "“"): 'quotes other than "'}
_NOT_BLANK = re.compile(r"\S")


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row with its line number, or row number if it has no line. Raises RuleViolation at the first bad row."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise _read_error(
            path, None, f"The name does not end in {join_words(SUFFIXES)}.", "Rename or convert the file."
        )
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise _read_error(
                path, 1, "This is a Git LFS pointer, not the data.", "Run `git lfs pull`, and pin it by `path`."
            )
    reader = _parquet if suffix == ".parquet" else _table if suffix in (".csv", ".tsv") else _json
    try:
        yield from reader(path)
    except UnicodeError:
        raise _read_error(
            path, _first_undecodable(path), "The text is not UTF-8 or UTF-16.", "Save it as UTF-8."
        ) from None


def _json(path: Path) -> Iterator[tuple[int, Row]]:
    """Read JSON Lines or a JSON document, detected from the content."""
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        head = list(itertools.islice(lines, 2))
        if head and _is_document(path, [line for _, line in head]):
            file.seek(0)
            yield from _document(path, file.read())
            return
        for number, line in itertools.chain(head, lines):
            yield number, _row(path, number, _parse(path, line.lstrip("\ufeff").rstrip(), number))


def _is_document(path: Path, head: list[str]) -> bool:
    first = head[0].strip()
    if first.startswith("[") or first == "{":
        return True
    return path.suffix.lower() == ".json" and not (first.endswith("}") and len(head) > 1)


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
        raise _read_error(path, 1, "The file holds no list of rows.", "Write a list of objects, or one object a line.")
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
        raise _read_error(path, first_line + error.lineno - 1, message) from None
    except (RecursionError, ValueError):
        raise _read_error(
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
        raise _read_error(path, line, f"{what} is not a JSON object.", 'Write each row as `{"prompt": …}`.')
    return value


def _table(path: Path) -> Iterator[tuple[int, Row]]:
    """Read CSV or TSV. Every cell stays a string, so that `007` is not read as 7."""
    csv.field_size_limit(1 << 30)
    with open_text(path) as file:
        skipped, line = 0, file.readline()
        while line and (not line.strip(",;\t| \n") or line.lower().lstrip('"').startswith("sep=")):
            skipped, line = skipped + 1, file.readline()
        outside_quotes = "".join(line.split('"')[::2])
        delimiter = max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=outside_quotes.count)
        padded = f"{delimiter} " in outside_quotes and outside_quotes.count(delimiter) == line.count(f"{delimiter} ")
        reader = csv.reader(itertools.chain([line], file), delimiter=delimiter, strict=True, skipinitialspace=padded)
        try:
            header = _header(path, skipped + 1, next(reader, []))
            for cells in reader:
                if not any(map(str.strip, cells)):
                    continue
                if len(cells) < len(header) or any(cells[len(header) :]):
                    message = f"The row has {pluralize(len(cells), 'cell')}, and the header on line {skipped + 1} has "
                    fix = f"Start the file with its header, and quote each cell that contains {delimiter!r}."
                    raise _read_error(path, skipped + reader.line_num, f"{message}{len(header)}.", fix)
                row = dict(zip(header, cells, strict=False))
                row.pop("", None)
                yield skipped + reader.line_num, row
        except csv.Error as error:
            raise _read_error(path, skipped + reader.line_num, f"Not valid CSV: {error}.") from None


def _header(path: Path, line: int, cells: list[str]) -> list[str]:
    """The column names, without trailing empty ones. An earlier empty name is an index column, as pandas writes."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
        raise _read_error(path, line, f"The header repeats {join_words(repeated, 'and')}.", "Rename one column.")
    return names


def _parquet(path: Path) -> Iterator[tuple[int, Row]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise _read_error(path, None, f"Not valid Parquet: {error}", "Copy or write the file again.") from None


def _first_undecodable(path: Path) -> int | None:
    with path.open("rb") as file:
        return next((n for n, line in enumerate(file, 1) if line.decode(errors="ignore").encode() != line), None)


def _read_error(path: Path, line: int | None, message: str, fix: str = DATA_READS.fix) -> RuleViolation:
    return RuleViolation(DATA_READS.fail(message, fix=fix, file=display_path(path), line=line))


def label(value: Any) -> str | None:
    """A column's value as a category name."""
    return value if value is None or isinstance(value, str) else dumps(value)
