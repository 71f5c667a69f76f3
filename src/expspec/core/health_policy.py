"""Which health warnings fail a run, and which are accepted."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# `audit` reports this rule of `verify` under another id.
_SAME_RULE = {"log-shows-steady-signal": "enough-steps-effective", "enough-steps-effective": "log-shows-steady-signal"}


@dataclass(frozen=True)
class HealthPolicy:
    """`expect.fail_on` and `expect.accept`. `audit` reads them from a record, without importing the spec's models."""

    fail_on: tuple[str, ...] = ()
    accept: Mapping[str, str] = field(default_factory=dict)

    def fails_on(self, rule: str) -> bool:
        return rule in self.fail_on or _SAME_RULE.get(rule) in self.fail_on

    def reason_for(self, rule: str, reward: str | None) -> str | None:
        """Why a warning is accepted, or None if it is not."""
        keys = (f"{rule}/{reward}" if reward else None, rule, _SAME_RULE.get(rule))
        return next((self.accept[key] for key in keys if key and key in self.accept), None)
