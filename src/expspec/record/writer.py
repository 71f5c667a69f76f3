"""Appending to `record.jsonl`, one event per line."""

import fcntl
import os
from pathlib import Path

from expspec.core.jsonio import dumps
from expspec.core.secrets import redact
from expspec.record.events import Event, Step
from expspec.record.names import RECORD

_FREE_TEXT = ("message", "finding")


def line_of(event: Event) -> bytes:
    """An event as it is stored. Secrets are masked only in free text, because the other values are read back."""
    values = event.model_dump(exclude_unset=True)
    values |= {key: redact(values[key]) for key in _FREE_TEXT if key in values}
    return (dumps({"event": event.kind, **values}) + "\n").encode()


class RecordWriter:
    """Writes events without buffering, so that each one survives a SIGKILL."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / RECORD
        self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        size = os.fstat(self._fd).st_size
        if size and os.pread(self._fd, 1, size - 1) != b"\n":
            os.write(self._fd, b"\n")

    def write(self, event: Event) -> None:
        line, size = line_of(event), os.fstat(self._fd).st_size
        try:
            while line:
                line = line[os.write(self._fd, line) :]
        except OSError:
            os.ftruncate(self._fd, size)
            raise
        if not isinstance(event, Step):
            os.fsync(self._fd)

    def claim(self) -> bool:
        """Mark the run as running for as long as this process lives. False if another process already has."""
        return _lock(self._fd, fcntl.LOCK_EX)

    def close(self) -> None:
        os.close(self._fd)


def is_running(run_dir: Path) -> bool:
    with (run_dir / RECORD).open("rb") as file:
        return not _lock(file.fileno(), fcntl.LOCK_SH)


def _lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # some network file systems have no locks
        return True
    return True
