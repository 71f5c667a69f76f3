import hashlib
import os
import subprocess

import pytest

from expspec.core import hashing


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Every file counts as large and as settled; gives the files that were really read."""
    read, paths = hashing._read_and_hash, []
    monkeypatch.setenv("EXPSPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hashing, "CACHED_FROM_BYTES", 1)
    monkeypatch.setattr(hashing, "SETTLED_AFTER_NS", -(10**9))
    monkeypatch.setattr(hashing, "_read_and_hash", lambda path: paths.append(path) or read(path))
    return paths


@pytest.fixture
def file(tmp_path):
    (tmp_path / "weights").write_bytes(b"old")
    return tmp_path / "weights"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_a_folders_hash_is_that_of_sha256sums_listing(tmp_path):
    for name in ("b.txt", "B.txt", "a/é c.bin", "a.txt", ".git/x", "a/.hidden", "__pycache__/m.pyc"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "link").symlink_to("b.txt")
    command = (
        "find -L . -type f -not -path '*/.*' -not -path '*/__pycache__/*' -printf '%P\\0'"
        " | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum"
    )
    expected = subprocess.check_output(command, shell=True, cwd=tmp_path, text=True).split()[0]
    assert hashing.sha256_path(tmp_path) == expected
    (tmp_path / "a/up").symlink_to("..")
    assert hashing.sha256_path(tmp_path) == expected


def test_an_unchanged_file_is_read_once(file, reads):
    assert [hashing.sha256_file(file), hashing.sha256_file(file), len(reads)] == [sha256(b"old")] * 2 + [1]


@pytest.mark.parametrize("replace", [False, True])
def test_a_change_that_keeps_size_and_modification_time_is_seen(file, reads, replace):
    hashing.sha256_file(file)
    before = file.stat()
    written = file.with_name("other") if replace else file
    while not written.exists() or written.stat().st_ctime_ns == before.st_ctime_ns:
        written.write_bytes(b"new")
    os.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))
    written.replace(file)
    assert hashing.sha256_file(file) == sha256(b"new")


def test_a_file_that_was_just_written_is_not_cached(file, reads, monkeypatch):
    monkeypatch.setattr(hashing, "SETTLED_AFTER_NS", 3600 * 10**9)
    hashing.sha256_file(file)
    assert not hashing.cache_dir().exists()


def test_a_file_that_changes_while_it_is_read_is_not_cached(file, reads, monkeypatch):
    monkeypatch.setattr(hashing, "_read_and_hash", lambda path: path.write_bytes(b"longer") and sha256(b"old"))
    hashing.sha256_file(file)
    assert not hashing.cache_dir().exists()


@pytest.mark.parametrize("damage", [b"", b"abc", b"\xff" * 64])
def test_a_damaged_entry_is_ignored(file, reads, damage):
    hashing.sha256_file(file)
    (entry,) = (hashing.cache_dir() / "sha256").iterdir()
    entry.write_bytes(damage)
    assert hashing.sha256_file(file) == sha256(b"old")


def test_a_cache_that_cannot_be_written_only_costs_time(file, reads, monkeypatch):
    monkeypatch.setenv("EXPSPEC_CACHE", str(file / "not a folder"))
    assert hashing.hash_files(file.parent) == {"weights": sha256(b"old")}
