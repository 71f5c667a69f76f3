"""Rows as lines of JSON, for hashing them and for keeping what `filter` and `map` gave."""

import base64
import json
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from expspec.sources.rows import Row

Located = tuple[Path, int, Row]
"""A row with the file and the line that it came from."""

_BYTES = "$bytes"


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, Path) or type(value).__name__ in ("Decimal", "UUID", "timedelta"):
        return str(value)
    raise TypeError(f"a {type(value).__name__}, which a dataset cannot hold")


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_plain)


def encoded(value: Any) -> bytes:
    """One line of JSON. The order of keys is kept, since a chat template can show it to the model."""
    return _ENCODER.encode(value).encode() + b"\n"


def _decoded(line: bytes) -> Any:
    if f'"{_BYTES}"'.encode() not in line:
        return json.loads(line)
    return json.loads(line, object_hook=lambda item: base64.b64decode(item[_BYTES]) if [*item] == [_BYTES] else item)


def stored_lines(rows: Iterable[Located], files: Sequence[Path]) -> Iterator[bytes]:
    numbers = {file: number for number, file in enumerate(files)}
    return (encoded([numbers[file], line, row]) for file, line, row in rows)


def restored_rows(lines: Iterable[bytes], files: Sequence[Path]) -> Iterator[Located]:
    return ((files[number], line, row) for number, line, row in map(_decoded, lines))


def shuffled(rows: Iterable[Located], files: Sequence[Path], seed: int) -> Iterator[Located]:
    """The rows in the order of `Dataset.shuffle(seed)`. They wait in a temporary file, not in memory."""
    import numpy as np

    with tempfile.TemporaryFile() as spool:
        starts = array("q", [0])
        for line in stored_lines(rows, files):
            starts.append(starts[-1] + spool.write(line))
        for number in np.random.default_rng(seed).permutation(len(starts) - 1):
            spool.seek(starts[number])
            yield from restored_rows([spool.readline()], files)
