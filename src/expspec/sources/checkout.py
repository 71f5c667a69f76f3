"""Checking out a commit into the cache, with its submodules and Git LFS files."""

import os
import posixpath
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.hashing import cache_dir, sha256_file
from expspec.core.secrets import redact_text
from expspec.core.staging import scratch_beside
from expspec.sources import git
from expspec.sources.rules import AVAILABLE, SourceUnavailable
from expspec.spec.pins import is_url

_REMOTE = ("https://", "http://", "ssh://", "git://")


def checkout(commit: Any, inner: str | None = None, *, offline: bool = False) -> Path:
    """Check out the commit's files at or below `inner` into the cache, verifying each. Returns the folder."""
    folder = folder_of(commit)
    if not write_files(commit, inner, folder, offline):
        message = f"Commit {commit.hexsha[:12]} has no file {inner}."
        raise RuleViolation(AVAILABLE.fail(message, fix="Give the path relative to the repository root."))
    return folder


def folder_of(commit: Any) -> Path:
    return cache_dir() / "commits" / str(commit.hexsha)


def write_files(commit: Any, inner: str | None, folder: Path, offline: bool) -> int:
    """Write the files at or below `inner` to `folder`, fetching only the submodules needed. Returns their number."""
    blobs = {name: blob for name, blob in git.files_at(commit, inner).items() if ".." not in Path(name).parts}
    for name, blob in blobs.items():
        if not git.holds(folder / name, blob):
            _write(commit, blob, folder / name, offline)
    written = len(blobs)
    for path, revision, below in overlapping(git.submodules(commit), inner):
        with git.repository(_location(commit, path), Path(), wanted=revision, offline=offline) as repo:
            written += write_files(git.commit_of(repo, revision), below, folder / path, offline)
    return written


def overlapping(submodules: dict[str, str], inner: str | None) -> Iterator[tuple[str, str, str | None]]:
    """Each submodule that contains `inner` or is inside it: its path, its commit, and the wanted path within it."""
    wanted = Path(inner or ".")
    for path, revision in submodules.items():
        if ".." in Path(path).parts:
            continue
        if Path(path).is_relative_to(wanted):
            yield path, revision, None
        elif wanted.is_relative_to(path):
            yield path, revision, wanted.relative_to(path).as_posix()


def _write(commit: Any, blob: Any, path: Path, offline: bool) -> None:
    with scratch_beside(cache_dir() / "commits" / "file") as scratch:
        partial = scratch / "content"
        if digest := git.lfs_hash(blob):
            shutil.copyfile(_lfs_object(commit, blob, digest, offline), partial)
        else:
            with partial.open("wb") as file:
                blob.stream_data(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        os.replace(partial, path)


def _lfs_object(commit: Any, blob: Any, digest: str, offline: bool) -> Path:
    from git import GitCommandError

    repo, what = commit.repo, f"{blob.path} is stored in Git LFS"
    stored = Path(repo.common_dir, "lfs", "objects", digest[:2], digest[2:4], digest)
    if not stored.is_file():
        if shutil.which("git-lfs") is None:
            raise SourceUnavailable(AVAILABLE.fail(f"{what}, and git-lfs is not installed.", fix="Install git-lfs."))
        if offline:
            raise SourceUnavailable(
                AVAILABLE.fail(f"{what}, and is not in this machine's cache.", fix="Run once with network access.")
            )
        try:
            repo.git.lfs("fetch", f"--include={blob.path}", "--exclude=", "origin", commit.hexsha, env=git.NO_PROMPT)
        except GitCommandError as error:
            cause = redact_text(str(error.stderr)).strip().strip("'").strip().splitlines()[-1]
            fix = "Check your access to the repository, and that the file was pushed with `git lfs push`."
            raise SourceUnavailable(AVAILABLE.fail(f"{what}, and cannot be fetched: {cause}", fix=fix)) from None
    if not stored.is_file() or sha256_file(stored) != digest:
        message = f"{what}, and git-lfs did not deliver the content that the commit names."
        raise RuleViolation(AVAILABLE.fail(message, fix=f"Delete {stored} if it exists, and try again."))
    return stored


def _location(commit: Any, path: str) -> str:
    """Where to fetch a submodule from: its clone in the working tree, or else its URL in .gitmodules."""
    repo = commit.repo
    if not repo.bare and Path(repo.working_dir, path, ".git").exists():
        return str(Path(repo.working_dir, path))
    listing = repo.git.config("--blob", f"{commit.hexsha}:.gitmodules", "--list", "-z")
    settings = dict(entry.partition("\n")[::2] for entry in listing.split("\0"))
    names = (key.removesuffix(".path") for key, value in settings.items() if key.endswith(".path") and value == path)
    url = settings.get(f"{next(names, '')}.url", "")
    parent = str(repo.remotes[0].url if repo.remotes else repo.working_dir)
    if url.startswith(("./", "../")):
        host, colon, folder = (
            parent.partition("://" if "://" in parent else ":") if is_url(parent) else ("", "", parent)
        )
        url = host + colon + posixpath.normpath(posixpath.join(folder, url))
    if url.startswith("/"):
        url = f"file://{url}"
    is_remote = url.startswith(_REMOTE) or (is_url(url) and "://" not in url and not url.startswith("-"))
    # A remote repository must not be able to pull local repositories into a bundle.
    if not is_remote and not (url.startswith("file://") and (parent.startswith("file://") or not is_url(parent))):
        message = f"The submodule {path} has no URL that can be fetched: .gitmodules gives `{redact_text(url)}`."
        raise RuleViolation(
            AVAILABLE.fail(message, fix="Clone the repository with its submodules, and pin that clone.")
        )
    return url
