"""The health warnings of a report, as the page and the card show them."""

from collections.abc import Iterable

from expspec.core.findings import Finding
from expspec.core.text import pluralize
from expspec.spec.health_rules import HEALTH_RULES


def health_warnings(findings: Iterable[Finding]) -> list[Finding]:
    """Every health rule that fired: first those that fail the run, and last those that the spec accepts."""
    fired = [f for f in findings if f.accepted or (f.rule in HEALTH_RULES and f.status in ("warn", "fail"))]
    return sorted(fired, key=lambda finding: ("fail", "warn", "accepted").index(label_of(finding)))


def label_of(finding: Finding) -> str:
    return "accepted" if finding.accepted else finding.status


def counted(warnings: list[Finding]) -> str:
    """Such as '3 health warnings, of which the spec accepts 1'."""
    total, accepted = pluralize(len(warnings), "health warning"), sum(bool(f.accepted) for f in warnings)
    if not accepted:
        return total
    return (
        f"{total}, which the spec accepts"
        if accepted == len(warnings)
        else f"{total}, of which the spec accepts {accepted}"
    )
