"""Telling a data file's format from its name, and opening it, compressed or not."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path, encoding_of
from expspec.sources.rules import DATA_READS

Row = dict[str, Any]

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
}
COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz", ".lz4", ".gzip", ".zstd")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")

_MAGIC_NUMBERS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "lz4": rb"\x04\x22\x4d\x18",
}


def suffix_of(name: str) -> str:
    """The extension that gives a file's format: `.jsonl` for `Train.JSONL.gz`."""
    stem, dot, last = name.lower().rpartition("/")[2].rpartition(".")
    if dot + last in COMPRESSIONS:
        _, dot, last = stem.rpartition(".")
    return dot + last if dot else ""


def format_of(name: str) -> str | None:
    """The format that a file is read as, or None if there is no reader for it."""
    return FORMATS.get(suffix_of(name))


def compression_of(path: Path) -> str | None:
    """The codec, by the first bytes: downloads lose or keep a `.gz` wrongly, and `.parquet.gzip` is plain Parquet."""
    with path.open("rb") as file:
        head = file.read(10)
    return next((codec for codec, magic in _MAGIC_NUMBERS.items() if re.match(magic, head)), None)


@contextlib.contextmanager
def open_data(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file as a stream of its decompressed bytes. Raises RuleViolation if the compressed data is damaged."""
    codec = compression_of(path)
    if codec is None:
        with path.open("rb") as file:
            yield file
        return
    import lzma
    import zlib

    try:
        with io.BufferedReader(_decompressed(path, codec), 1 << 16) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        message = f"The {codec} data is damaged or cut short: {str(error).rstrip('.')}."
        raise read_error(path, None, message, "Copy or download the file again.") from None


def _decompressed(path: Path, codec: str) -> Any:
    if codec == "gzip":  # quicker to import than pyarrow
        import gzip

        return gzip.open(path)
    if codec == "xz":  # the one codec that pyarrow lacks
        import lzma

        return lzma.open(path)
    import pyarrow

    return pyarrow.CompressedInputStream(str(path), codec)


@contextlib.contextmanager
def open_data_text(path: Path, encoding: str | None, errors: str = "strict") -> Iterator[TextIO]:
    """Open a file as text. A byte order mark overrules `encoding`, and without either the text is UTF-8."""
    with open_data(path) as file:
        detected = encoding_of(file.peek(4)[:4])
        with io.TextIOWrapper(file, encoding if encoding and detected == "utf-8" else detected, errors) as text:
            yield text


def read_error(path: Path, line: int | None, message: str, fix: str = DATA_READS.fix) -> RuleViolation:
    return RuleViolation(DATA_READS.fail(message, fix=fix, file=display_path(path), line=line))
