"""The registry of rules. A rule is declared once, beside the code that applies it."""

from dataclasses import dataclass
from typing import Any

from expspec.core.findings import Finding, Status

RULES: dict[str, "Rule"] = {}


@dataclass(frozen=True)
class Rule:
    """A stable id that states what holds on a healthy input, why it matters, and the usual way to mend a breach.

    The methods make findings. Their keywords are the fields of `Finding`; a `fix` replaces the rule's general one.
    """

    id: str
    reason: str
    fix: str

    def __post_init__(self) -> None:
        if RULES.setdefault(self.id, self) != self:
            raise ValueError(f"two rules are named {self.id}")

    def finding(self, status: Status, message: str, **details: Any) -> Finding:
        if status not in ("pass", "deferred"):
            details.setdefault("fix", self.fix)
        return Finding(self.id, status, message, **details)

    def ok(self, message: str, **details: Any) -> Finding:
        return self.finding("pass", message, **details)

    def warn(self, message: str, **details: Any) -> Finding:
        return self.finding("warn", message, **details)

    def fail(self, message: str, **details: Any) -> Finding:
        return self.finding("fail", message, **details)

    def unverified(self, message: str, **details: Any) -> Finding:
        return self.finding("unverified", message, **details)

    def deferred(self, message: str, **details: Any) -> Finding:
        return self.finding("deferred", message, **details)
