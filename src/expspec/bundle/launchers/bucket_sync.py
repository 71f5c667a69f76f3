"""Runs a job while keeping a copy of its run folder in a mounted bucket, and restores the folder from there first.

    python3 bucket_sync.py RUN_DIR COPY COMMAND...

A mounted bucket cannot append or rename, so files are copied whole. The record is copied last, and so never names a
checkpoint that the bucket lacks. A bundle carries this file, which needs only the machine's own Python, 3.8 or later.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

RECORD, STOP_REQUEST = "record.jsonl", "stop-requested"
INTERVAL_SECONDS = 60
LAST_PAUSES_SECONDS = (10, 30, 90, 270)
CANNOT_START, NETWORK_ERROR = 2, 75


class Copy:
    def __init__(self, run_dir: Path, copy: Path) -> None:
        self.run_dir, self.copy = run_dir, copy
        self._copied: dict[Path, tuple[int, int]] = {}
        self._removed: set[str] = set()
        self._record = b""

    def restore(self) -> bool:
        """Bring the run folder up to the copy. Returns False if the two hold different runs."""
        ours, self._record = _record(self.run_dir), _record(self.copy)
        if ours.startswith(self._record):
            return True
        if not self._record.startswith(ours):
            return False
        print(f"Restoring the run from {self.copy}.", file=sys.stderr)
        for name in _files(self.copy):
            _copy(self.copy / name, self.run_dir / name)
        self.run_dir.mkdir(parents=True, exist_ok=True)
        (self.run_dir / RECORD).write_bytes(self._record)
        self._copied = {name: _stamp(self.run_dir / name) for name in _files(self.copy)}
        return True

    def update(self, is_last: bool = False) -> None:
        """Copy the changes. If a file vanishes or cannot be written, raise OSError and keep the old record."""
        if not (record := _record(self.run_dir)):
            return
        for name in _files(self.run_dir):
            if self._copied.get(name) != (stamp := _stamp(self.run_dir / name)):
                _copy(self.run_dir / name, self.copy / name)
                self._copied[name] = stamp
        if record != self._record:
            self.copy.mkdir(parents=True, exist_ok=True)
            (self.copy / RECORD).write_bytes(record)
            self._record = record
        # The trainer deletes a checkpoint just before it records the next one, so the copy keeps it one round longer.
        removed = {path.name for path in self.copy.glob("checkpoint-*") if not (self.run_dir / path.name).exists()}
        for folder in removed if is_last else removed & self._removed:
            shutil.rmtree(self.copy / folder, ignore_errors=True)
        self._removed = removed


def main(arguments: list[str]) -> int:
    copy = Copy(Path(arguments[0]), Path(arguments[1]))
    try:
        is_same_run = copy.restore()
    except OSError as error:
        print(f"Cannot restore the run from the bucket: {error}. Launch the job again.", file=sys.stderr)
        return NETWORK_ERROR
    if not is_same_run:
        print(f"{copy.run_dir} and {copy.copy} hold different runs. Move one of them away.", file=sys.stderr)
        return CANNOT_START
    try:
        copy.copy.mkdir(parents=True, exist_ok=True)
        (copy.copy / ".writable").write_bytes(b"")
        (copy.copy / ".writable").unlink()
    except OSError as error:
        print(f"Cannot write to the bucket: {error}. Give the machine write access to it.", file=sys.stderr)
        return CANNOT_START
    job = subprocess.Popen(arguments[2:])
    signal.signal(signal.SIGTERM, lambda *_: job.terminate())
    while True:
        try:
            status = job.wait(INTERVAL_SECONDS)
            break
        except subprocess.TimeoutExpired:
            _try_update(copy)
    for pause in (0, *LAST_PAUSES_SECONDS):
        time.sleep(pause)
        if _try_update(copy, is_last=True):
            return status if status >= 0 else 128 - status
    return NETWORK_ERROR


def _try_update(copy: Copy, is_last: bool = False) -> bool:
    try:
        copy.update(is_last)
    except OSError as error:
        print(f"The run's copy in the bucket is not up to date: {error}.", file=sys.stderr)
        return False
    return True


def _record(folder: Path) -> bytes:
    """The whole lines of a run's record."""
    try:
        content = (folder / RECORD).read_bytes()
    except FileNotFoundError:
        return b""
    return content[: content.rfind(b"\n") + 1]


def _files(folder: Path) -> list[Path]:
    """A run's files, without the record, links, locks and unfinished exports."""
    paths = (Path(above, name) for above, _, names in os.walk(folder, onerror=_raise) for name in names)
    names = (path.relative_to(folder) for path in paths if not path.is_symlink())
    kept = (name for name in names if not (name.parts[0].startswith(".") or name.parts[0].endswith(".partial")))
    return sorted(name for name in kept if str(name) not in (RECORD, STOP_REQUEST))


def _raise(error: OSError) -> None:
    raise error


def _stamp(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
