"""The rule for pairs of GRPO options that cannot be used together."""

from collections.abc import Iterator, Mapping

from expspec.core.findings import Finding
from expspec.core.rules import Rule

COMPOSES = Rule(
    "grpo-options-compose",
    reason="Some pairs of settings cannot both be carried out, and one of them would silently do something else.",
    fix="Remove one of the two.",
)

MULTI_TURN = "`grpo.environment` plays episodes of several turns"


def conflicts(field: str, reasons: Mapping[str, object]) -> Iterator[Finding]:
    """One error at `field` for each reason whose value is true."""
    for reason, applies in reasons.items():
        if applies:
            yield COMPOSES.fail(f"`{field}` cannot be carried out: {reason}.", field=field)
