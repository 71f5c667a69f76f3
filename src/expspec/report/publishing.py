"""What holds for every output that leaves the machine: no credential, no machine path, and nothing overwritten."""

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
_AROUND = 30


def require_no_secret(content: Any, what: str) -> None:
    """Raises Refusal. Give it the values, since escaping them for a page can hide a credential's looks."""
    hidden = environment_secrets()
    for text in _texts(content):
        if holds_secret(text, hidden, prose=True):
            masked = redact_text(text, hidden)
            at = masked.find(MASK)
            place = " ".join(masked[max(0, at - _AROUND) : at + _AROUND].split())
            message = f"The {what} was not written, since it would hold what looks like a credential: “{place}”."
            raise RuleViolation(
                NO_SECRET.fail(message, fix="Revoke the credential, and remove it from where it is stored.")
            )


def require_own(path: Path, is_own: Callable[[bytes], bool]) -> None:
    """Raises ExpspecError unless `path` is free, or holds what an earlier call of the same command wrote."""
    if os.path.lexists(path) and not (path.is_file() and is_own(path.read_bytes())):
        message = f"{display_path(path)} exists, and this command did not write it."
        raise ExpspecError(message, fix="Move it away, or write somewhere else.")


def without_paths(report: Report, folders: Iterable[Path]) -> Report:
    """The report with each path cut down to what lies below one of `folders`, or else to its last part."""
    known = {str(spelling) for folder in folders for spelling in (os.path.abspath(folder), folder.resolve())} - {"/"}

    def cut(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: cut(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [cut(item) for item in value]
        if not isinstance(value, str) or "/" not in value:
            return value
        for folder in sorted(known, key=len, reverse=True):
            value = re.sub(rf"(?<![\w/.-]){re.escape(folder)}/", "", value)
            value = re.sub(rf"(?<![\w/.-]){re.escape(os.path.dirname(folder))}/(?=\w)", "", value)
        return _ABSOLUTE.sub("", value)

    findings = [replace(f, message=cut(f.message), fix=cut(f.fix), file=cut(f.file)) for f in report.findings]
    tables = [replace(table, title=cut(table.title), rows=cut(table.rows)) for table in report.tables]
    return replace(report, summary=cut(report.summary), findings=findings, tables=tables)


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
