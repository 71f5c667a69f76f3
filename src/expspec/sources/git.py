"""Git repositories: resolving revisions, and reading files at a commit."""

import contextlib
import functools
import hashlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.hashing import cache_dir, sha256_file
from expspec.core.secrets import redact_text
from expspec.core.staging import scratch_beside
from expspec.core.text import LFS_POINTER, display_path
from expspec.sources.rules import AVAILABLE, SourceUnavailable
from expspec.spec.pins import is_url, locate

_LINK_MODE = 0o120000
_LONGEST_POINTER = 1024
NO_PROMPT = {"GIT_TERMINAL_PROMPT": "0"}


@contextlib.contextmanager
def repository(location: str, root: Path, *, wanted: str | None, offline: bool = False) -> Iterator[Any]:
    """Open a local clone, or a cached mirror of a URL. A mirror is fetched unless it has the commit `wanted`."""
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")
    import git

    try:
        repo = _mirror(location, wanted, offline) if is_url(location) else _clone(locate(root, location))
        with repo:
            yield repo
    except git.GitCommandNotFound:
        raise SourceUnavailable(AVAILABLE.fail("The `git` program is not installed.", fix="Install git.")) from None
    except git.GitCommandError as error:
        stderr = redact_text(str(error.stderr)).strip().removeprefix("stderr: ").strip("'\n").splitlines()
        fatal = (line for line in stderr if line.startswith("fatal: "))
        cause = next(fatal, "".join(stderr[-1:])).removeprefix("fatal: ")
        fix = "Check the address and your access to it, or pass `--offline`."
        if "dubious ownership" in cause:
            folder = cause.partition("'")[2].rstrip("'")
            cause = f"the clone at {folder} belongs to another user"
            fix = f"If you trust it, run `git config --global --add safe.directory {shlex.quote(folder)}`."
        raise SourceUnavailable(AVAILABLE.fail(redact_text(f"git cannot read {location}: {cause}"), fix=fix)) from None


def commit_of(repo: Any, revision: str | None) -> Any:
    """The commit that a hash, branch or tag names; HEAD for None."""
    if commit := _find(repo, revision or "HEAD"):
        return commit
    name = repo.remotes.origin.url if repo.bare and repo.remotes else display_path(repo.working_dir)
    message = f"{name} has no commit {revision}." if revision else f"{name} has no commit yet."
    fix = "Commit or fetch it, or run `expspec pin --update` on the spec."
    if revision and Path(repo.common_dir, "shallow").exists():
        message = f"{name} is a shallow clone, and lacks commit {revision}."
        fix = "Run `git fetch --unshallow`. In GitHub Actions, check out with `fetch-depth: 0`."
    raise RuleViolation(AVAILABLE.fail(redact_text(message), fix=fix))


def files_at(commit: Any, inner: str | None) -> dict[str, Any]:
    """The commit's blobs at or below a path, by path from the repository root. Symlinks are skipped."""
    try:
        item = commit.tree if inner in (None, ".") else commit.tree / inner
    except KeyError:
        return {}
    items = item.traverse() if item.type == "tree" else [item]
    return {str(blob.path): blob for blob in items if blob.type == "blob" and blob.mode != _LINK_MODE}


def submodules(commit: Any) -> dict[str, str]:
    """The commit of each submodule, by path from the repository root."""
    return _submodules(commit) if files_at(commit, ".gitmodules") else {}


@functools.lru_cache(maxsize=16)
def _submodules(commit: Any) -> dict[str, str]:
    entries = (entry.partition("\t") for entry in commit.repo.git.ls_tree("-r", "-d", "-z", commit.hexsha).split("\0"))
    return {path: facts.split()[2] for facts, _, path in entries if facts.startswith("160000 ")}


def lfs_hash(blob: Any) -> str | None:
    """The SHA-256 of the real content, where the blob is a Git LFS pointer."""
    content = blob.data_stream.read() if blob.size < _LONGEST_POINTER else b""
    found = content.startswith(LFS_POINTER) and re.search(rb"^oid sha256:([0-9a-f]{64})$", content, re.MULTILINE)
    return found[1].decode() if found else None


def holds(path: Path, blob: Any) -> bool:
    """Whether the file has the blob's content or, for an LFS pointer, the content that it points to."""
    if not path.is_file():
        return False
    if expected := lfs_hash(blob):
        return sha256_file(path) == expected
    if path.stat().st_size != blob.size:
        return False
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % blob.size))
    return bool(digest.hexdigest() == blob.hexsha)


def _find(repo: Any, revision: str) -> Any:
    import git

    try:
        return repo.commit(repo.git.rev_parse("--verify", "--end-of-options", f"{revision}^{{commit}}"))
    except (git.GitCommandError, ValueError):
        return None


def _clone(folder: Path) -> Any:
    import git

    try:
        repo = git.Repo(folder, search_parent_directories=True, expand_vars=False)
        repo.git.rev_parse("--git-dir")  # raises with git's own reason, such as another user's ownership
        return repo
    except git.NoSuchPathError:
        raise SourceUnavailable(AVAILABLE.fail(f"The repository {display_path(folder)} does not exist.")) from None
    except git.InvalidGitRepositoryError:
        fix = "Commit the files to a repository, or pin them by `sha256`."
        raise SourceUnavailable(
            AVAILABLE.fail(f"{display_path(folder)} is not inside a git repository.", fix=fix)
        ) from None


def _mirror(url: str, wanted: str | None, offline: bool) -> Any:
    import git

    folder = cache_dir() / "mirrors" / hashlib.sha256(url.encode()).hexdigest()[:24]
    repo = git.Repo(folder, expand_vars=False) if folder.is_dir() else None
    if repo is not None and wanted and _find(repo, wanted):
        return repo
    if offline and not url.startswith("file://"):
        raise SourceUnavailable(
            AVAILABLE.fail(f"{redact_text(url)} is not in this machine's cache.", fix="Run once with network access.")
        )
    if repo is not None:
        repo.git.fetch("--prune", "origin", env=NO_PROMPT)
        return repo
    with scratch_beside(folder) as partial:
        git.Git().clone("--mirror", "--", url, str(partial), env=NO_PROMPT)
        with contextlib.suppress(OSError):  # another process was faster
            partial.rename(folder)
    return git.Repo(folder, expand_vars=False)
