"""Writing a folder atomically: under a temporary name first, and with cleanup if the process is killed."""

import contextlib
import fcntl
import glob
import os
import re
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def scratch_beside(final: Path) -> Iterator[Path]:
    """Create a temporary folder `NAME.PID.partial` next to `final`. It is removed unless the caller renames it.

    SIGTERM and SIGHUP remove it too. After SIGKILL it stays until `final` is written again.
    """
    remove_abandoned(final)
    folder = final.with_name(f"{final.name}.{os.getpid()}.partial")
    folder.mkdir(parents=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with _exiting_on_signals():
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def is_scratch_of(path: Path, name: str) -> bool:
    """Whether `path` is a temporary folder for `name`, as this or an earlier release names them."""
    return bool(re.fullmatch(rf"\.?{re.escape(name)}\.\d+\.(partial|new|old)", path.name))


def remove_abandoned(final: Path) -> None:
    """Delete the temporary folders for `final` that killed processes left behind."""
    for folder in final.parent.glob(f"*{glob.escape(final.name)}.*"):
        if is_scratch_of(folder, final.name) and folder.is_dir() and not _in_use(folder):
            shutil.rmtree(folder, ignore_errors=True)


def make_readable(folder: Path) -> None:
    """Give each file the default permissions, since safetensors makes its files readable only by their owner."""
    usual = folder.stat().st_mode & 0o666  # the folder was created under the same umask
    for path in folder.rglob("*"):
        if path.is_file() and not path.is_symlink():
            with contextlib.suppress(OSError):
                path.chmod(path.stat().st_mode | usual)


def _in_use(folder: Path) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError:
        return True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # locked, or the file system does not support locks
        return True
    finally:
        os.close(descriptor)
    return False


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn the signals that would end the process at once into SystemExit, so that `finally` blocks run."""

    def exit_on_signal(number: int, _: Any) -> None:
        raise SystemExit(128 + number)

    can_handle = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if can_handle and signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, exit_on_signal)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
