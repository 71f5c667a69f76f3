"""Unified diffs of the prompts, templates and code behind two pins, where both texts can still be found."""

import contextlib
import difflib
import hashlib
import json
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from expspec.core.errors import ExpspecError
from expspec.core.secrets import redact_text
from expspec.core.text import decode
from expspec.plan.plan import PLAN
from expspec.record.names import BUNDLE
from expspec.sources import code, git
from expspec.sources.fetch import fetch
from expspec.spec.loader import Contract
from expspec.spec.pins import Code, Function, TextSource, clone_top, is_url, locate

MAX_BYTES = 1 << 20
MAX_COMMITS = 50
_UNAVAILABLE = (ExpspecError, OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclass
class TextDiffs:
    """The diffs between two specs. A file's diff is given once, with the first field that pins it."""

    a: Contract
    b: Contract
    _shown: set[str] = field(default_factory=set)

    def of(self, path: str) -> str | None:
        old, new = self.a.pinned.get(path), self.b.pinned.get(path)
        if isinstance(old, TextSource) or isinstance(new, TextSource):
            return _unified(self._prompt(path, self.a), self._prompt(path, self.b))
        if isinstance(old, Function) and isinstance(new, Function) and old.function and new.function:
            pairs = list(self._function_files(old, new))
        elif isinstance(old, Code) and isinstance(new, Code):
            pairs = list(self._code_files(old, new))
        else:
            return None
        diffs = [f"--- {name}\n+++ {name}\n{text}" for name, was, now in pairs if (text := _unified(was, now))]
        fresh = [text for text in diffs if text not in self._shown]
        self._shown.update(fresh)
        return "\n".join(fresh) or None

    def _prompt(self, path: str, contract: Contract) -> bytes | None:
        source = contract.pinned.get(path)
        if not isinstance(source, TextSource):
            return b""
        if source.path is not None and source.sha256:
            return self._with_hash(source.sha256, contract.local(source.path))
        with contextlib.suppress(*_UNAVAILABLE):
            copies = (copy for bundle in _bundles(contract) for copy in bundle.glob(f"inputs/{path}*"))
            content = _read(next(copies, None) or fetch(source, contract.root, offline=True))
            return content if source.sha256 in (None, hashlib.sha256(content).hexdigest()) else None
        return None

    def _function_files(self, old: Function, new: Function) -> Iterator[tuple[str, bytes | None, bytes | None]]:
        """Each file whose hash differs between two functions, with its two contents."""
        sides = [(old, self.a.local(old.source_file)), (new, self.b.local(new.source_file))]
        if old.sha256 and new.sha256 and old.sha256 != new.sha256:
            yield sides[1][1].name, self._with_hash(old.sha256, sides[0][1]), self._with_hash(new.sha256, sides[1][1])
        hashes = [{**function.imports, **function.files} for function, _ in sides]
        for name in sorted(hashes[0].keys() | hashes[1].keys()):
            if hashes[0].get(name) != hashes[1].get(name) and bool(old.sha256) == bool(new.sha256):
                was, now = (
                    self._with_hash(own[name] or "", locate(file.parent, name)) if name in own else b""
                    for own, (_, file) in zip(hashes, sides, strict=True)
                )
                yield name, was, now

    def _code_files(self, old: Code, new: Code) -> Iterator[tuple[str, bytes | None, bytes | None]]:
        """Each file that either `code` pin covers, with its content in the two commits."""
        copies = [_bundled_code(self.a), _bundled_code(self.b)]
        names = {*(copies[0] or _covered(old, self.a)), *(copies[1] or _covered(new, self.b))}
        before, after = _committed(old, self.a, names), _committed(new, self.b, names)
        for name in sorted(names):
            yield name, before.get(name, copies[0].get(name)), after.get(name, copies[1].get(name))

    def _with_hash(self, sha256: str, file: Path) -> bytes | None:
        """The content that has this hash: in either side's bundle, in the file, or in the file's git history."""
        for contents in (_copies(self.a, sha256), _copies(self.b, sha256), _current(file), _history(file)):
            with contextlib.suppress(*_UNAVAILABLE), contextlib.closing(contents):
                for content in contents:
                    if hashlib.sha256(content).hexdigest() == sha256:
                        return content
        return None


def _unified(old: bytes | None, new: bytes | None) -> str | None:
    if old is None or new is None:
        return None
    try:
        before, after = (redact_text(decode(content), prose=True) for content in (old, new))
    except UnicodeError:
        return None
    lines = difflib.unified_diff(before.split("\n"), after.split("\n"), lineterm="")
    return None if "\0" in before + after else "\n".join(list(lines)[2:]) or None


def _read(file: Path) -> bytes:
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise ValueError("not a small file")
    return file.read_bytes()


def _bundles(contract: Contract) -> list[Path]:
    """The bundle that a spec was read from, or that of its run."""
    folder = contract.path.parent
    return [] if contract.tree else [own for own in (folder, folder / BUNDLE) if (own / PLAN).is_file()]


def _copies(contract: Contract, sha256: str) -> Generator[bytes, None, None]:
    for bundle in _bundles(contract):
        hashes = json.loads((bundle / PLAN).read_bytes())["carried"]["sha256"]
        yield from (_read(bundle / name) for name, own in hashes.items() if own == sha256)


def _current(file: Path) -> Generator[bytes, None, None]:
    yield _read(file)


def _history(file: Path) -> Generator[bytes, None, None]:
    top = clone_top(file.parent)
    if not (top / ".git").exists():
        return
    name = file.relative_to(top).as_posix()
    with git.repository(str(top), top, wanted=None, offline=True) as repo:
        for commit in repo.iter_commits(paths=name, max_count=MAX_COMMITS):
            blob = git.files_at(commit, name).get(name)
            if blob is not None and blob.size <= MAX_BYTES:
                yield blob.data_stream.read()


def _bundled_code(contract: Contract) -> dict[str, bytes]:
    """A bundle's copies of the files of its `code` repository, by path from the repository root."""
    files = {}
    for bundle in _bundles(contract):
        with contextlib.suppress(*_UNAVAILABLE):
            carried = json.loads((bundle / PLAN).read_bytes())["carried"]
            top = PurePosixPath(carried["tops"]["code"])
            for name, sha256 in carried["sha256"].items():
                with contextlib.suppress(ValueError):  # outside the repository, or large
                    if hashlib.sha256(content := _read(bundle / name)).hexdigest() == sha256:
                        files[PurePosixPath(name).relative_to(top).as_posix()] = content
    return files


def _covered(pin: Code, contract: Contract) -> set[str]:
    """The files that a spec's `code` pin covers, as far as this machine can tell."""
    names: set[str] = set()
    with contextlib.suppress(*_UNAVAILABLE):
        top = code.code_top(pin, contract, offline=True) if is_url(pin.git) else clone_top(contract.local(pin.git))
        names.update(file.relative_to(top).as_posix() for file in code.listed_files(pin, top))
        for function in contract.pinned.values():
            if isinstance(function, Function) and function.function and not function.sha256:
                names.update(f.relative_to(top).as_posix() for f in code.function_facts(function, contract, top).files)
    return names


def _committed(pin: Code, contract: Contract, names: set[str]) -> dict[str, bytes]:
    """The content of these files in the pinned commit. A file that the commit lacks is empty."""
    files: dict[str, bytes] = {}
    with (
        contextlib.suppress(*_UNAVAILABLE),
        git.repository(pin.git, contract.root, wanted=pin.revision, offline=True) as repo,
    ):
        commit = git.commit_of(repo, pin.revision)
        submodules = tuple(f"{path}/" for path in git.submodules(commit))
        for name in (name for name in names if not name.startswith(submodules)):
            if (blob := git.files_at(commit, name).get(name)) is None:
                files[name] = b""
            elif blob.size <= MAX_BYTES and not git.lfs_hash(blob):
                files[name] = blob.data_stream.read()
    return files
