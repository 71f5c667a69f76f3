"""How a process that may not append to the record reports a failure: in a file that the record's writer collects.

Appends from two machines can overwrite each other on NFS, so the record has one writer at a time.
"""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from expspec.core.jsonio import write_atomic
from expspec.record.events import Stop
from expspec.record.reader import read_record
from expspec.record.writer import RecordWriter, line_of

_PREFIX = "failure-"


def hand_over(run_dir: Path, sender: str, stops: Iterable[Stop]) -> None:
    """Leave a failure of the current launch for `collect`. Raises OSError if it cannot be written."""
    name = f"{_PREFIX}{_this_launch(run_dir)[0]}-{sender}.jsonl"
    write_atomic(run_dir / name, b"".join(map(line_of, stops)))


def has_failed(run_dir: Path) -> bool:
    """Whether any process of the current launch has reported a failure."""
    waiting = _files(run_dir)  # listed first, since `collect` deletes a file only after it has recorded it
    launch, recorded = _this_launch(run_dir)
    return bool(recorded) or any(file.name.startswith(f"{_PREFIX}{launch}-") for file in waiting)


def collect(writer: RecordWriter, more: Sequence[Stop] = ()) -> None:
    """Append the failures that were handed over, and then `more`. Each cause is recorded once."""
    run_dir = writer.path.parent
    if not (files := _files(run_dir)) and not more:
        return
    launch, recorded = _this_launch(run_dir)
    stops: list[Stop] = []
    for file in files:
        if file.name.startswith(f"{_PREFIX}{launch}-"):
            with contextlib.suppress(OSError, ValueError):
                stops += map(Stop.model_validate_json, file.read_bytes().splitlines())
    seen = {stop.message for stop in recorded}
    for stop in (*stops, *more):
        if stop.message not in seen:
            seen.add(stop.message)
            writer.write(stop)
    for file in files:
        file.unlink(missing_ok=True)


def _files(run_dir: Path) -> list[Path]:
    return [run_dir / name for name in sorted(os.listdir(run_dir)) if name.startswith(_PREFIX)]


def _this_launch(run_dir: Path) -> tuple[int, list[Stop]]:
    """The number of the current launch, and the failures that the record has of it."""
    record = read_record(run_dir)
    return (len(record.segments), record.segments[-1].events(Stop)) if record and record.segments else (0, [])
