"""Reporting a changed file once, however many fields pin it, with the command that moves only those pins."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from expspec.core.findings import Finding
from expspec.core.text import join_words
from expspec.sources.rules import DATA_READS, PIN_HOLDS
from expspec.spec.loader import Contract
from expspec.spec.pins import Function

ROWS_IS_NO_LIMIT = "`rows` is the number of rows in the files, which `expspec pin` writes."


def once_per_file(findings: Iterable[Finding], contract: Contract) -> list[Finding]:
    """Merge the failures and warnings that differ only in their field."""
    groups: dict[object, list[Finding]] = {}
    for index, finding in enumerate(findings):
        is_problem = finding.status in ("fail", "warn")
        key = (finding.rule, finding.status, finding.message, finding.file, finding.line) if is_problem else index
        groups.setdefault(key, []).append(finding)
    return [_merged(group, contract) for group in groups.values()]


def limit_advice(rows: int) -> str:
    return f"{ROWS_IS_NO_LIMIT} To use only the first {rows:,}, write `limit: {rows}` in its place."


def _merged(group: Sequence[Finding], contract: Contract) -> Finding:
    first = group[0]
    owners = list(dict.fromkeys(filter(None, (_owner(finding.field, contract) for finding in group))))
    if len(owners) > 1:
        named = join_words((f"`{owner}`" for owner in owners), "and", most=5)
        first = replace(first, message=f"{first.message} This concerns {named}.")
    if not owners or not first.fix or first.rule not in (PIN_HOLDS.id, DATA_READS.id):
        return first
    flags = " ".join(f"--only {field}" for field in _fewest_fields(owners, contract))
    fix = first.fix.replace("expspec pin --update", f"expspec pin {flags}")
    if fix != first.fix and all(isinstance(contract.pinned[owner], Function) for owner in owners):
        fix += " `expspec run --repin` also does that."
    is_count = (first.field or "").endswith(".rows") and isinstance(first.expected, int)
    if is_count and isinstance(first.observed, int) and first.expected < first.observed:
        fix = f"{limit_advice(first.expected)} Otherwise run `expspec pin {flags}` on the spec."
    return replace(first, fix=fix)


def _owner(field: str | None, contract: Contract) -> str | None:
    """The innermost source or function that contains a field."""
    return max((name for name in contract.pinned if f"{field}.".startswith(f"{name}.")), key=len, default=None)


def _fewest_fields(owners: Sequence[str], contract: Contract) -> list[str]:
    """Name a list in place of its items, if all of them are meant."""
    fields = []
    for owner in owners:
        whole = re.sub(r"\.\d+$", "", owner)
        items = {name for name in contract.pinned if name.startswith(f"{whole}.")}
        fields.append(whole if items <= set(owners) else owner)
    return list(dict.fromkeys(fields))
