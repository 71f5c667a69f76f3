"""The cache of prepared data. Every entry can be computed again, so the folder may be deleted between jobs."""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.hashing import SETTLED_AFTER_NS, cache_dir, stamps
from expspec.core.jsonio import write_atomic

REMEMBERED_FROM_BYTES = 1 << 20
KEPT_FOR_DAYS = 60
_PREPARING_CODE = ("sources", "runtime/dataset", "features/evaluation")


def cache_key(*parts: Any) -> str:
    """A name for whatever these values determine. It changes with the code that prepares data."""
    return hashlib.sha256(json.dumps([_code_version(), parts], default=str).encode()).hexdigest()[:32]


def data_cache() -> Path:
    """The cache folder, or a private temporary one if the usual one cannot be written, as in many containers."""
    folder = cache_dir() / "data"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK | os.X_OK):
        return folder
    private = Path(tempfile.gettempdir(), f"expspec-data-{os.getuid()}")
    with contextlib.suppress(OSError):
        private.mkdir(mode=0o700, exist_ok=True)
        if private.lstat().st_uid == os.getuid():
            return private
    raise ExpspecError(f"Cannot write the data cache {folder}.", fix="Set EXPSPEC_CACHE to a writable folder.")


@contextlib.contextmanager
def cache_entry(name: str) -> Iterator[Path]:
    """An entry's folder, locked, so that of several ranks or jobs one fills it while the others wait."""
    folder = data_cache() / name
    if not folder.exists():
        _remove_unused(folder.parent)
    folder.mkdir(exist_ok=True)
    with locked(folder / "lock"):
        with contextlib.suppress(OSError):
            os.utime(folder)
        yield folder


@contextlib.contextmanager
def locked(file: Path) -> Iterator[None]:
    with file.open("a") as lock:
        with contextlib.suppress(OSError):  # without locks the work is done twice, and each file is still whole
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def remembered(what: Any, files: Sequence[Path], compute: Callable[[], Any], keep: Callable[[Any], bool] = bool) -> Any:
    """The JSON value that `compute` derives from large files, cached until one of them is written again."""
    before = stamps(files)
    if sum(size for size, _, _ in before.values()) < REMEMBERED_FROM_BYTES:
        return compute()
    name = cache_key(what, [(str(file), stamp) for file, stamp in before.items()]) + ".json"
    with contextlib.suppress(OSError, ValueError, ExpspecError):
        return json.loads((data_cache() / name).read_bytes())
    is_settled = time.time_ns() - max(max(stamp[1:]) for stamp in before.values()) > SETTLED_AFTER_NS
    value = compute()
    if is_settled and keep(value) and stamps(files) == before:
        with contextlib.suppress(OSError, ExpspecError):
            write_atomic(data_cache() / name, json.dumps(value))
    return value


def _remove_unused(cache: Path) -> None:
    oldest = time.time() - KEPT_FOR_DAYS * 86_400
    for entry in cache.iterdir():
        with contextlib.suppress(OSError):
            if entry.stat().st_mtime >= oldest:
                continue
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()


@functools.cache
def _code_version() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder in _PREPARING_CODE:
        for file in sorted((package / folder).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
