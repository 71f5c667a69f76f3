"""Git repositories: resolving a revision, and reading files as a commit has them."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expspec.core.errors import Refusal
from expspec.core.hashing import cache_dir
from expspec.core.secrets import redact_text
from expspec.core.text import shown
from expspec.sources.problems import AVAILABLE, NotHere
from expspec.spec.pins import is_url, locate

_LINK_MODE = 0o120000


@contextlib.contextmanager
def repository(location: str, root: Path, *, wanted: str | None, offline: bool = False) -> Iterator[Any]:
    """A local clone, or a mirror of a URL in the cache, fetched unless it already has the commit `wanted`."""
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")
    import git

    try:
        repo = _mirror(location, wanted, offline) if is_url(location) else _clone(locate(root, location))
        with repo:
            yield repo
    except git.GitCommandNotFound:
        raise NotHere(AVAILABLE.fail("The `git` program is not installed.", fix="Install git.")) from None
    except git.GitCommandError as error:
        said = redact_text(str(error.stderr)).strip().removeprefix("stderr: ").strip("'\n").splitlines()
        cause = next((line for line in said if line.startswith("fatal: ")), "".join(said[-1:])).removeprefix("fatal: ")
        fix = "Check the address and your access to it, or pass `--offline`."
        raise NotHere(AVAILABLE.fail(f"git cannot read {location}: {cause}", fix=fix)) from None


def commit_of(repo: Any, revision: str | None) -> Any:
    """The commit that a hash, branch or tag names; HEAD for None."""
    if commit := _find(repo, revision or "HEAD"):
        return commit
    name = repo.remotes.origin.url if repo.bare and repo.remotes else shown(repo.working_dir)
    message = f"{name} has no commit {revision}." if revision else f"{name} has no commit yet."
    raise Refusal(AVAILABLE.fail(message, fix="Commit or fetch it, or run `expspec pin --update` on the spec."))


def files_at(commit: Any, inner: str | None) -> dict[str, Any]:
    """The blobs at or below a path of the commit, by their path from the top. Links are left out."""
    try:
        item = commit.tree if inner in (None, ".") else commit.tree / inner
    except KeyError:
        return {}
    items = item.traverse() if item.type == "tree" else [item]
    return {str(blob.path): blob for blob in items if blob.type == "blob" and blob.mode != _LINK_MODE}


def holds(path: Path, blob: Any) -> bool:
    """Whether the file has the blob's content."""
    if not path.is_file() or path.stat().st_size != blob.size:
        return False
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % blob.size))
    return bool(digest.hexdigest() == blob.hexsha)


def checkout(commit: Any, inner: str | None = None) -> Path:
    """A folder in the cache that holds the commit's files at or below `inner`, each checked against its blob."""
    folder = cache_dir() / "commits" / commit.hexsha
    blobs = files_at(commit, inner)
    if not blobs:
        message = f"Commit {commit.hexsha[:12]} has no file {inner}."
        raise Refusal(AVAILABLE.fail(message, fix="Name the file from the top of the repository."))
    for name, blob in blobs.items():
        path = folder / name
        if ".." in Path(name).parts or holds(path, blob):
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as partial:
            blob.stream_data(partial)
        os.chmod(partial.name, 0o644)
        os.replace(partial.name, path)
    return folder


def _find(repo: Any, revision: str) -> Any:
    import git

    try:
        return repo.commit(repo.git.rev_parse("--verify", "--end-of-options", f"{revision}^{{commit}}"))
    except (git.GitCommandError, ValueError):
        return None


def _clone(folder: Path) -> Any:
    import git

    try:
        return git.Repo(folder, search_parent_directories=True, expand_vars=False)
    except git.NoSuchPathError:
        raise NotHere(AVAILABLE.fail(f"The repository {shown(folder)} does not exist.")) from None
    except git.InvalidGitRepositoryError:
        fix = "Commit the files to a repository, or pin them by `sha256`."
        raise NotHere(AVAILABLE.fail(f"{shown(folder)} is not inside a git repository.", fix=fix)) from None


def _mirror(url: str, wanted: str | None, offline: bool) -> Any:
    import git

    folder = cache_dir() / "mirrors" / hashlib.sha256(url.encode()).hexdigest()[:24]
    repo = git.Repo(folder, expand_vars=False) if folder.is_dir() else None
    if repo is not None and wanted and _find(repo, wanted):
        return repo
    if offline and not url.startswith("file://"):
        raise NotHere(AVAILABLE.fail(f"{url} is not in this machine's cache.", fix="Allow the network once."))
    environment = {"GIT_TERMINAL_PROMPT": "0"}
    if repo is not None:
        repo.git.fetch("--prune", "origin", env=environment)
        return repo
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        git.Git().clone("--mirror", "--", url, str(partial), env=environment)
        with contextlib.suppress(OSError):  # another process was faster
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return git.Repo(folder, expand_vars=False)
