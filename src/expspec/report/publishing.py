"""Safeguards for published output: no credentials, no local paths, and no overwriting of other files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Report
from expspec.core.secrets import MASK, environment_secrets, holds_secret, redact_text
from expspec.core.text import display_path
from expspec.spec.credentials import NO_SECRET

_ABSOLUTE = re.compile(r"(?<![\w:/.<~-])(?:~|\.\.)?/(?:[\w.@+=-]+/)+(?=[\w.@+-])")
_CONTEXT_CHARACTERS = 30


def require_no_secret(content: Any, what: str) -> None:
    """Raise RuleViolation if the content has a credential. Call it before escaping, which can disguise one."""
    hidden = environment_secrets()
    for text in _texts(content):
        if holds_secret(text, hidden, prose=True):
            masked = redact_text(text, hidden)
            at = masked.find(MASK)
            place = " ".join(masked[max(0, at - _CONTEXT_CHARACTERS) : at + _CONTEXT_CHARACTERS].split())
            message = f"The {what} was not written, since it would contain what looks like a credential: “{place}”."
            raise RuleViolation(
                NO_SECRET.fail(message, fix="Revoke the credential, and remove it from where it is stored.")
            )


def require_overwritable(path: Path, is_own: Callable[[bytes], bool]) -> None:
    """Raise ExpspecError if `path` exists and was not written by an earlier call of the same command."""
    if os.path.lexists(path) and not (path.is_file() and is_own(path.read_bytes())):
        message = f"{display_path(path)} exists, and this command did not write it."
        raise ExpspecError(message, fix="Move it away, or write somewhere else.")


def without_paths(report: Report, folders: Iterable[Path]) -> Report:
    """Make each path in the report relative to one of `folders`, or else reduce it to its file name."""
    known = {str(spelling) for folder in folders for spelling in (os.path.abspath(folder), folder.resolve())} - {"/"}

    def shorten(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: shorten(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [shorten(item) for item in value]
        if not isinstance(value, str) or "/" not in value:
            return value
        for folder in sorted(known, key=len, reverse=True):
            value = re.sub(rf"(?<![\w/.-]){re.escape(folder)}/", "", value)
            value = re.sub(rf"(?<![\w/.-]){re.escape(os.path.dirname(folder))}/(?=\w)", "", value)
        return _ABSOLUTE.sub("", value)

    findings = [
        replace(f, message=shorten(f.message), fix=shorten(f.fix), file=shorten(f.file)) for f in report.findings
    ]
    tables = [replace(table, title=shorten(table.title), rows=shorten(table.rows)) for table in report.tables]
    return replace(report, summary=shorten(report.summary), findings=findings, tables=tables)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif is_dataclass(value):
        yield from _texts(list(vars(value).values()))
    elif isinstance(value, Mapping):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
