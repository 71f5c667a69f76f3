"""Decoding text files in the common encodings, and formatting helpers for messages."""

import codecs
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def encoding_of(head: bytes) -> str:
    """Detect a file's encoding from its first bytes: a byte order mark, UTF-16's zero bytes, or else UTF-8."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) >= 2 and (head[0] == 0) != (head[1] == 0):
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8"


def decode(content: bytes) -> str:
    """Decode a file's content, with LF line endings and no byte order mark. Raises UnicodeDecodeError."""
    return content.decode(encoding_of(content[:4])).replace("\r\n", "\n").replace("\r", "\n")


def open_text(path: Path, *, newline: str | None = None) -> TextIO:
    """Open a text file for reading, in its detected encoding."""
    with path.open("rb") as file:
        encoding = encoding_of(file.read(4))
    return path.open(encoding=encoding, newline=newline)


def closest(word: str, choices: Iterable[str]) -> str | None:
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:200].lower(), by_lower, n=1, cutoff=0.65)
    return by_lower[matches[0]] if matches else None


def pluralize(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def join_words(items: Iterable[object], word: str = "or", most: int = 8) -> str:
    """Join items as 'a, b or c', listing no more than `most` of them."""
    names = [str(item) for item in items]
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def display_path(path: Path | str) -> str:
    """Format a path for a message: relative if it is inside the working directory."""
    absolute = Path(os.path.abspath(path))
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute)


def duration(seconds: float) -> str:
    """Format a duration as '45 s', '12 min', '3.5 h' or '6 days'."""
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    if seconds >= 3 * 86400:
        return f"{seconds / 86400:.0f} days"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
