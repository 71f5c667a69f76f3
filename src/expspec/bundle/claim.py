"""Locking a run folder, so that two launches never write to the same one."""

import contextlib
import fcntl
import os
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.text import display_path

CLAIM = ".claim"
CLAIM_VARIABLE = "EXPSPEC_CLAIM"
"""Passes the lock's token to the job, so that it can use the folder that its own launch has locked."""
_ABANDONED_AFTER_SECONDS = 600


class FolderTaken(ExpspecError):
    def __init__(self, run_dir: Path) -> None:
        super().__init__(
            f"Another launch is using {display_path(run_dir)}.", fix="Choose another run folder, or wait for it."
        )


@contextlib.contextmanager
def claimed(run_dir: Path) -> Iterator[str]:
    """Lock the folder until the block or this process ends, and yield the token. Raises FolderTaken."""
    path, inherited = run_dir / CLAIM, os.environ.get(CLAIM_VARIABLE)
    with contextlib.suppress(OSError):
        inherited = inherited if path.read_text() == inherited else None
    if inherited and path.exists():
        yield inherited
        return
    if run_dir.exists() and not run_dir.is_dir():
        raise ExpspecError(f"{display_path(run_dir)} is a file.", fix="Choose another run folder.")
    is_new = not run_dir.exists()
    descriptor, token = _acquire(path), f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}"
    try:
        os.ftruncate(descriptor, 0)
        os.write(descriptor, token.encode())
        yield token
    finally:
        path.unlink(missing_ok=True)
        os.close(descriptor)
        if is_new:
            with contextlib.suppress(OSError):  # unless something was written to it
                run_dir.rmdir()


def is_claimed(run_dir: Path) -> bool:
    """Whether a live launch holds the folder. It does not try the lock, which could turn away a launch."""
    try:
        with (run_dir / CLAIM).open("rb") as file:
            return not _is_abandoned(file.fileno())
    except OSError:
        return False


def _acquire(path: Path) -> int:
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor, acquired = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), True
        except FileExistsError:
            descriptor, acquired = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            acquired = True
        except BlockingIOError:
            acquired = False
        except OSError:  # some network file systems have no locks
            acquired = acquired or _is_abandoned(descriptor)
        if acquired and os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)
        if not acquired:
            raise FolderTaken(path.parent)


def _is_abandoned(descriptor: int) -> bool:
    """Whether a lock file is stale: its process is gone or, if that ran on another host, the file is old."""
    host, pid, _ = [*os.pread(descriptor, 512, 0).decode(errors="replace").split(), "", "", ""][:3]
    if host != socket.gethostname() or not pid.isdecimal():
        return time.time() - os.fstat(descriptor).st_mtime > _ABANDONED_AFTER_SECONDS
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
