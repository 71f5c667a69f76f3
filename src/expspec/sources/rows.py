"""Reading the rows of one data file, whatever its format, for both validation and the job."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.jsonio import dumps
from expspec.core.text import LFS_POINTER, join_words
from expspec.sources.readers.arrow import read_arrow, read_parquet
from expspec.sources.readers.files import (
    COMPRESSIONS,
    FORMATS,
    IMAGE_SUFFIXES,
    Row,
    format_of,
    open_data_text,
    read_error,
)
from expspec.sources.readers.json_rows import read_json
from expspec.sources.readers.tables import read_table

__all__ = ["Row", "label", "read_rows"]

_IMAGE_FOLDER_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def read_rows(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Row]]:
    """Each row with its line number, or row number if it has no line. Raises RuleViolation at the first bad row.

    `encoding` is that of a text file without a byte order mark. The default is UTF-8.
    """
    rows = _reader(path, encoding)
    if path.name in _IMAGE_FOLDER_METADATA:
        rows = ((line, _with_images(row)) for line, row in rows)
    try:
        yield from rows
    except UnicodeError:
        raise _undecodable(path, encoding) from None


def _reader(path: Path, encoding: str | None) -> Iterator[tuple[int, Row]]:
    kind = format_of(path.name)
    if kind is None:
        message = f"The name does not end in {join_words(FORMATS)}, with or without {join_words(COMPRESSIONS[:5])}."
        raise read_error(path, None, message, "Rename, unpack or convert the file.")
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            fix = "Run `git lfs pull`, and pin it by `path`."
            raise read_error(path, 1, "This is a Git LFS pointer, not the data.", fix)
    if kind == "parquet":
        return read_parquet(path)
    if kind == "arrow":
        return read_arrow(path)
    return {"json": read_json, "csv": read_table, "text": _read_lines}[kind](path, encoding)


def _read_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, Row]]:
    """One row for each line, blank ones too, as `datasets` reads a text file."""
    with open_data_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            yield number, {"text": line.removesuffix("\n")}


def _with_images(row: Row) -> Row:
    """Fill the image column from the file names in an image folder's metadata, as `datasets` does."""
    for theirs, ours in (("file_name", "image"), ("file_names", "images")):
        value = row.get(theirs)
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, str) and first.lower().endswith(IMAGE_SUFFIXES) and not {"image", "images"} & row.keys():
            return row | {ours: value}
    return row


def _undecodable(path: Path, encoding: str | None) -> RuleViolation:
    try:
        with open_data_text(path, encoding, errors="surrogateescape") as file:
            line = next((number for number, text in enumerate(file, 1) if _UNDECODED_BYTE.search(text)), None)
    except UnicodeError:  # a wide encoding, whose bad bytes cannot be escaped
        line = 1
    if encoding:
        return read_error(path, line, f"The text is not {encoding}.", "Correct `encoding`, or save the file as UTF-8.")
    fix = "Save it as UTF-8, or set the data source's `encoding`. Excel on Windows writes `encoding: cp1252`."
    return read_error(path, line, "The text is not UTF-8 or UTF-16.", fix)


def label(value: Any) -> str | None:
    """A column's value as a category name."""
    return value if value is None or isinstance(value, str) else dumps(value)
