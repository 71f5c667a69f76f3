"""Fetching the image files that the rows of a Hub or git dataset name, from the same commit as the rows."""

import contextlib
import json
import os
import posixpath
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from expspec.core.hashing import cache_dir
from expspec.core.jsonio import digest_of, write_atomic
from expspec.sources import checkout, git, hub
from expspec.sources.readers.files import IMAGE_SUFFIXES
from expspec.sources.rows import read_rows
from expspec.sources.tally import data_files
from expspec.spec.data import DataSource


def from_hub(source: DataSource, path: Path, held_out: bool, *, offline: bool) -> None:
    """Download the images that the rows at `path` name. Offline, raise SourceUnavailable unless all are cached."""
    repo, revision = source.repo or "", source.revision or ""
    top = hub.cached(repo, revision, source.repo_type)
    names = _needed(source, path, held_out, top, hub.known_files(repo, revision, source.repo_type) or ())
    if not offline:
        hub.download(repo, revision, source.repo_type, names)
    elif not all((top / name).is_file() for name in names):
        raise hub.not_cached(repo, revision)


def from_git(source: DataSource, path: Path, held_out: bool, commit: Any, *, offline: bool) -> None:
    """Check out the images that the rows at `path` name."""
    if source.file is not None:  # otherwise the whole commit is there
        top = checkout.folder_of(commit)
        for name in _needed(source, path, held_out, top, git.files_at(commit, None)):
            checkout.write_files(commit, name, top, offline)


def _needed(source: DataSource, path: Path, held_out: bool, top: Path, listing: Collection[str]) -> list[str]:
    """The repository's images that the rows name. The answer is cached, since a commit never changes."""
    images = {name for name in listing if name.lower().endswith(IMAGE_SUFFIXES)}
    if not images:
        return []
    files = {os.path.relpath(file, top): file for file in data_files(path, source, held_out)}
    stored = cache_dir() / "listings" / "images" / f"{digest_of([source.location, source.revision, *files])}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return sorted(images.intersection(json.loads(stored.read_bytes())))
    named = {
        posixpath.normpath(posixpath.join(posixpath.dirname(name), image))
        for name, file in files.items()
        for _, row in read_rows(file, source.encoding)
        for image in _image_names(row)
    }
    needed = sorted(named & images)
    with contextlib.suppress(OSError):
        stored.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(stored, json.dumps(needed))
    return needed


def _image_names(value: Any) -> Iterator[str]:
    """Every text that ends like an image's name, in any column, since the spec may rename or reshape the columns."""
    if isinstance(value, str):
        if value[-5:].lower().endswith(IMAGE_SUFFIXES):
            yield value.removeprefix("file://").replace("\\", "/")
    elif isinstance(value, dict):
        if not value.get("bytes"):  # an embedded image keeps the name that it once had
            yield from _image_names(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _image_names(item)
