"""Fetching a source to a local path, and reporting missing or mismatched pins."""

import codecs
import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.hashing import files_below, sha256_file
from expspec.core.text import decode, display_path
from expspec.sources import git, loose_images, snapshots
from expspec.sources.checkout import checkout
from expspec.sources.rules import AVAILABLE, PIN_HOLDS, PINNED, SourceUnavailable
from expspec.spec.data import DataSource
from expspec.spec.pins import REVISION, SHA256, Source, locate

_MAX_DIAGNOSED_BYTES = 256 << 20
_UNREACHABLE = "unreachable"
_GIT_NETWORK_ERROR = re.compile(
    r"could not resolve|failed to connect|connection (refused|reset|closed)|timed out|timeout|network is unreachable"
    r"|no such host|early EOF|hung up unexpectedly|returned error: (429|5\d\d)|server error|rate limit",
    re.IGNORECASE,
)


def hub_is_off() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def fetch(source: Source, root: Path, *, offline: bool, weights: bool = True, held_out: bool = False) -> Path:
    """The source as a local file or folder. Without `weights`, only a Hub model's config files are downloaded."""
    if source.path is not None:
        path = locate(root, source.path)
        if not path.exists() and (scheme := re.search(r"(?:^|/)(s3|gs|gcs|az|abfs|hf|https?):/", source.path)):
            message = f"`path` names a file on this machine, and cannot be an address like {scheme[1]}://."
            raise RuleViolation(
                AVAILABLE.fail(message, fix="Download or mount it and give its path, or use `repo` or `git`.")
            )
        if not path.exists():
            raise SourceUnavailable(AVAILABLE.fail(f"{display_path(path)} does not exist."))
        if not (path.is_file() or path.is_dir()):
            raise RuleViolation(
                AVAILABLE.fail(f"{display_path(path)} is a pipe or a device, which cannot be read twice.")
            )
        return path
    offline = offline or (source.git is None and hub_is_off())
    try:
        if source.git is not None:
            return _from_git(source, root, offline, held_out)
        path = _from_hub(source, offline, weights, held_out)
        if isinstance(source, DataSource):
            loose_images.from_hub(source, path, held_out, offline=offline)
        return path
    except SourceUnavailable as error:
        if offline or (source.git is not None and not _GIT_NETWORK_ERROR.search(str(error))):
            raise
        raise SourceUnavailable(*(replace(finding, observed=_UNREACHABLE) for finding in error.findings)) from None


def is_network_error(finding: Finding) -> bool:
    """Whether `fetch` failed for a reason that may pass, such as a rate limit or a server that is down."""
    return finding.rule == AVAILABLE.id and finding.observed == _UNREACHABLE


def _from_git(source: Source, root: Path, offline: bool, held_out: bool) -> Path:
    with git.repository(source.location, root, wanted=source.revision, offline=offline) as repo:
        commit = git.commit_of(repo, source.revision)
        path = checkout(commit, source.file, offline=offline) / (source.file or "")
        if isinstance(source, DataSource):
            loose_images.from_git(source, path, held_out, commit, offline=offline)
        return path


def _from_hub(source: Source, offline: bool, weights: bool, held_out: bool) -> Path:
    if offline:
        return snapshots.cached(source, weights, held_out)
    try:
        return snapshots.downloaded(source, weights, held_out)
    except SourceUnavailable as unreachable:
        try:
            return snapshots.cached(source, weights, held_out)
        except SourceUnavailable:
            raise unreachable from None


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
    """The finding for a hash mismatch. It says so if only the line endings or the encoding differ."""
    message = f"{display_path(path)} has SHA-256 {observed[:12]}, and the pin is {expected[:12]}."
    fix = PIN_HOLDS.fix
    if cause := _cosmetic_change(path, expected):
        message = f"{display_path(path)} differs from its pin only in {cause}."
        fix = (
            "Save it as it was pinned (in git: `* text=auto eol=lf` in .gitattributes), or run `expspec pin --update`."
        )
    return PIN_HOLDS.fail(message, fix=fix, field=field, expected=expected, observed=observed)


def altered_in_cache(folder: Path) -> list[str]:
    """Files of a Hub snapshot that no longer have the SHA-256 under which the Hub's cache stored them."""
    # Only the first link names the SHA-256. After a download through Xet, a second leads on to a file that is named by
    # its Xet hash, which has 64 hex digits too.
    stored = {name: (folder / name).readlink().name for name in files_below(folder) if (folder / name).is_symlink()}
    return [name for name, blob in stored.items() if SHA256.fullmatch(blob) and sha256_file(folder / name) != blob]


def _cosmetic_change(path: Path, expected: str) -> str | None:
    if not path.is_file() or path.stat().st_size > _MAX_DIAGNOSED_BYTES:
        return None
    content = path.read_bytes()
    variants = _encoding_variants(content)
    return next((cause for variant, cause in variants if hashlib.sha256(variant).hexdigest() == expected), None)


def _encoding_variants(content: bytes) -> Iterator[tuple[bytes, str]]:
    """The content with other line endings or encodings, each with a description of the difference."""
    unix = content.replace(b"\r\n", b"\n")
    yield unix, "its line ends: it has CRLF, and the pinned file has LF"
    yield unix.replace(b"\n", b"\r\n"), "its line ends: it has LF, and the pinned file has CRLF"
    yield unix.replace(b"\r", b"\n"), "its line ends: it has CR, and the pinned file has LF"
    yield content.rstrip(b"\r\n"), "a line end after its last line"
    yield content.removesuffix(b"\n"), "a line end after its last line"
    yield content + b"\n", "the missing line end after its last line"
    yield content.removeprefix(codecs.BOM_UTF8), "a byte order mark at its start"
    yield codecs.BOM_UTF8 + content, "the missing byte order mark at its start"
    with contextlib.suppress(UnicodeError):
        yield decode(content).encode(), "its encoding or line ends: the pinned file is UTF-8 with LF"
