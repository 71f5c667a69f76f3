"""What `expspec pin` says about the values that it wrote."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding, Report, Table
from expspec.core.text import display_path, join_words, pluralize
from expspec.sources.rules import PINNED
from expspec.spec.loader import Contract


def written(before: Contract, pins: Mapping[str, Mapping[str, Any]]) -> Iterator[Finding]:
    """A finding for each value that was written, with the old one as `expected` and the new one as `observed`."""
    for name, values in pins.items():
        for key, value in values.items():
            field, old = f"{name}.{key}", getattr(before.pinned[name], key)
            yield PINNED.ok(f"Pinned `{field}`.", field=field, expected=None if old == {} else old, observed=value)


def pin_report(findings: Sequence[Finding], files: Sequence[Path] = (), *, forced: bool = False) -> Report:
    """The report of the problems and written values in `findings`. With `forced`, existing pins were recomputed."""
    values = [finding for finding in findings if finding.status == "pass"]
    failures = len({finding.field for finding in findings if finding.status == "fail"})
    where = f" to {join_words(map(display_path, dict.fromkeys(files)), 'and')}" if files else ""
    sentences = [
        f"Wrote {pluralize(len(values), 'value')}{where}." if values else "",
        f"{pluralize(failures, 'pin')} could not be set." if failures else "",
    ]
    unchanged = "No pin has changed." if forced else "Every pin is already set."
    rows = [row for finding in values for row in _rows(finding)]
    if any(old is not None for _, old, _ in rows):
        table = Table("Pinned", ("field", "old", "new"), rows)
    else:
        table = Table("Pinned", ("", ""), [(field, new) for field, _, new in rows])
    return Report(findings, " ".join(filter(None, sentences)) or unchanged, tables=[table] if rows else [])


def _rows(finding: Finding) -> Iterator[tuple[str | None, Any, Any]]:
    """One row for a value. A mapping of files gets one for each file that changed."""
    old, new = finding.expected, finding.observed
    if not isinstance(new, dict):
        yield finding.field, old, new
        return
    for file in {**(old := old or {}), **new}:
        if old.get(file) != new.get(file):
            yield f"{finding.field} {file}", old.get(file), new.get(file)
