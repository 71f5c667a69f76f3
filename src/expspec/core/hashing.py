"""SHA-256 of files and folders, with a cache for large files."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from expspec.core.jsonio import write_atomic

CACHED_FROM_BYTES = 16 << 20
SETTLED_AFTER_NS = 3 * 10**9
_HEX = re.compile(r"[0-9a-f]{64}")


def cache_dir() -> Path:
    if chosen := os.environ.get("EXPSPEC_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "expspec"


def sha256_file(path: Path) -> str:
    """The SHA-256 of a file, cached if the file is large.

    A cache entry is keyed by path, inode, size, mtime and ctime; a program cannot reset the ctime. The device is left
    out, since each NFS client numbers it differently. A file that changed in the last few seconds is not cached, since
    a second write could get the same timestamp.
    """
    before = path.stat()
    if before.st_size < CACHED_FROM_BYTES:
        return _read_and_hash(path)
    entry = cache_dir() / "sha256" / _cache_key(path, before)
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if _HEX.fullmatch(known := entry.read_text()):
            return known
    settled = time.time_ns() - max(before.st_ctime_ns, before.st_mtime_ns) > SETTLED_AFTER_NS
    digest = _read_and_hash(path)
    if settled and _cache_key(path, path.stat()) == entry.name:
        with contextlib.suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(entry, digest)
    return digest


def files_below(folder: Path) -> list[str]:
    """List a folder recursively, as sorted relative names. Follows symlinks; skips hidden files and `__pycache__`."""
    return sorted(_walk(folder, "", frozenset()))


def hash_files(folder: Path, names: list[str] | None = None) -> dict[str, str]:
    names = files_below(folder) if names is None else names
    if sum((folder / name).stat().st_size for name in names) < CACHED_FROM_BYTES:
        return {name: sha256_file(folder / name) for name in names}
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(max_workers=min(8, os.cpu_count() or 1)) as pool:
        return dict(zip(names, pool.map(lambda name: sha256_file(folder / name), names), strict=True))


def sha256_listing(hashes: Mapping[str, str]) -> str:
    """The hash of `sha256sum`'s output for these files, in order of name."""
    listing = "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes))
    return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()


def sha256_path(path: Path) -> str:
    return sha256_listing(hash_files(path)) if path.is_dir() else sha256_file(path)


def stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, int, int]]:
    """The size, mtime and ctime of each file at or below these paths, to detect later writes."""
    found = {}
    for path in paths:
        for file in [path / name for name in files_below(path)] if path.is_dir() else [path]:
            with contextlib.suppress(FileNotFoundError):
                stat = file.stat()
                found[file] = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return found


def _read_and_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _cache_key(path: Path, stat: os.stat_result) -> str:
    facts = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in above:
        return
    for entry in folder.iterdir():
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir():
            yield from _walk(entry, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file() or not entry.exists():
            yield prefix + entry.name
