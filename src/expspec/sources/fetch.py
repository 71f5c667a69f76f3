"""From a source to a local path, and from that path to the check of its pin."""

import codecs
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from expspec.core.errors import Refusal
from expspec.core.findings import Finding
from expspec.core.hashing import files_below, sha256_file
from expspec.core.text import decode, shown
from expspec.sources import data, git, hub
from expspec.sources.problems import AVAILABLE, PIN_HOLDS, PINNED, NotHere
from expspec.spec.data import DataSource
from expspec.spec.pins import REVISION, SHA256, ModelSource, Source, locate

_PLANNING_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template")
_EXPLAINED_UP_TO = 256 << 20


def hub_is_off() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def fetch(source: Source, root: Path, *, offline: bool, weights: bool = True, held_out: bool = False) -> Path:
    """The source as a local file or folder. Without `weights`, a Hub model brings only what planning reads."""
    if source.path is not None:
        path = locate(root, source.path)
        if not path.exists():
            raise NotHere(AVAILABLE.fail(f"{shown(path)} does not exist."))
        return path
    if source.git is not None:
        with git.repository(source.git, root, wanted=source.revision, offline=offline) as repo:
            return git.checkout(git.commit_of(repo, source.revision), source.file) / (source.file or "")
    if not (offline or hub_is_off()):
        try:
            return _downloaded(source, weights, held_out)
        except NotHere as unreachable:
            try:
                return _cached(source, weights, held_out)
            except Refusal:
                raise unreachable from None
    return _cached(source, weights, held_out)


def missing_pins(
    field: str, revision: str | None = None, sha256: str | None = None, *, needs: str
) -> Iterator[Finding]:
    """Findings for a pin that is absent or not a full hash. `needs` is `revision` or `sha256`."""
    if revision is None and needs == "revision":
        yield PINNED.fail(f"`{field}` has no `revision`.", field=field)
    elif revision is not None and not REVISION.fullmatch(revision):
        message = f"`{revision}` is a branch, a tag or a short hash; a pin is a commit of 40 hex digits."
        yield PINNED.fail(message, field=f"{field}.revision", observed=revision)
    if sha256 is None and needs == "sha256":
        yield PINNED.fail(f"`{field}` has no `sha256`.", field=field)
    elif sha256 is not None and not SHA256.fullmatch(sha256):
        yield PINNED.fail("A `sha256` is 64 hex digits.", field=f"{field}.sha256", observed=sha256)


def broken_pin(field: str, path: Path, expected: str, observed: str) -> Finding:
    """The finding for a hash that differs, saying so where only line ends or the encoding are to blame."""
    message = f"{shown(path)} has SHA-256 {observed[:12]}, and the pin is {expected[:12]}."
    fix = PIN_HOLDS.fix
    if cause := _cosmetic_change(path, expected):
        message = f"{shown(path)} differs from its pin only in {cause}."
        fix = (
            "Save it as it was pinned (in git: `* text=auto eol=lf` in .gitattributes), or run `expspec pin --update`."
        )
    return PIN_HOLDS.fail(message, fix=fix, field=field, expected=expected, observed=observed)


def altered_in_cache(folder: Path) -> list[str]:
    """Files of a Hub snapshot that no longer have the SHA-256 under which the Hub's cache stored them."""
    stored = {name: (folder / name).resolve().name for name in files_below(folder)}
    return [name for name, blob in stored.items() if SHA256.fullmatch(blob) and sha256_file(folder / name) != blob]


def _downloaded(source: Source, weights: bool, held_out: bool) -> Path:
    repo, revision = source.repo or "", source.revision or ""
    if source.file and not isinstance(source, ModelSource):
        try:
            if (path := hub.cached(repo, revision, source.repo_type) / source.file).is_file():
                return path
        except NotHere:
            pass
    if isinstance(source, ModelSource) and not weights:
        try:
            return _cached(source, True, held_out)
        except NotHere:
            pass
    names = hub.list_files(repo, revision, source.repo_type)
    prefix = f"{source.file}/" if source.file else ""
    inner = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    if isinstance(source, ModelSource):
        wanted = hub.model_files(names, source.file)
        if not any(name.endswith(".safetensors") for name in wanted):
            message = f"{repo} has no safetensors weights at {revision[:12]}."
            raise Refusal(AVAILABLE.fail(message, fix="Pin a revision that has them; pickles are never loaded."))
        wanted = [name for name in wanted if weights or Path(name).name.startswith(_PLANNING_FILES)]
    elif source.file in names:
        wanted = [source.file or ""]
    elif isinstance(source, DataSource) and inner:
        cards = [f"{prefix}README.md"] if "README.md" in inner else []
        card = hub.download(repo, revision, source.repo_type, cards) / f"{prefix}README.md"
        wanted = [prefix + name for name in data.choose(inner, source, held_out, card)]
    else:
        message = f"{repo} has no file {source.file} at {revision[:12]}." if source.file else f"{repo} is many files."
        raise Refusal(AVAILABLE.fail(message, fix="Set `file` to one of the repository's files."))
    return hub.download(repo, revision, source.repo_type, wanted) / (source.file or "")


def _cached(source: Source, weights: bool, held_out: bool) -> Path:
    repo, revision = source.repo or "", source.revision or ""
    path = hub.cached(repo, revision, source.repo_type) / (source.file or "")
    whole = path.exists()
    if isinstance(source, ModelSource):
        needed = ["config.json", "tokenizer_config.json", *(["*.safetensors"] if weights else [])]
        whole = all(any(path.glob(pattern)) for pattern in needed)
    elif isinstance(source, DataSource) and path.is_dir():
        try:
            data.data_files(path, source, held_out)
        except Refusal:
            whole = False
    if not whole:
        raise hub.not_cached(repo, revision)
    return path


def _cosmetic_change(path: Path, expected: str) -> str | None:
    if not path.is_file() or path.stat().st_size > _EXPLAINED_UP_TO:
        return None
    content = path.read_bytes()
    unix = content.replace(b"\r\n", b"\n")
    candidates = [
        (unix, "its line ends: it has CRLF, and the pinned file has LF"),
        (unix.replace(b"\n", b"\r\n"), "its line ends: it has LF, and the pinned file has CRLF"),
        (content.rstrip(b"\r\n"), "a line end after its last line"),
        (content.removesuffix(b"\n"), "a line end after its last line"),
        (content + b"\n", "the missing line end after its last line"),
        (content.removeprefix(codecs.BOM_UTF8), "a byte order mark at its start"),
    ]
    try:
        candidates.append((decode(content).encode(), "its encoding or line ends: the pinned file is UTF-8 with LF"))
    except UnicodeError:
        return None
    return next((cause for variant, cause in candidates if hashlib.sha256(variant).hexdigest() == expected), None)
