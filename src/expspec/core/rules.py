"""The `Rule` class and the registry of all rules."""

from dataclasses import dataclass
from typing import Any

from expspec.core.findings import Finding, Status

RULES: dict[str, "Rule"] = {}


@dataclass(frozen=True)
class Rule:
    """A check's stable id, the reason for the check, and the usual fix. The id says what is true when it passes.

    The methods create findings. Their keywords are the fields of `Finding`; `fix` overrides the rule's default fix.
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
