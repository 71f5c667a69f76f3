"""The rule for pairs of GRPO options that cannot be used together."""

from collections.abc import Iterator, Mapping

from expspec.core.findings import Finding
from expspec.core.rules import Rule

COMPOSES = Rule(
    "grpo-options-compose",
    reason="Some settings are incompatible: if both were set, one would silently behave differently.",
    fix="Remove one of the two.",
)

MULTI_TURN = "`grpo.environment` runs multi-turn episodes"


def conflicts(field: str, reasons: Mapping[str, object]) -> Iterator[Finding]:
    """One error at `field` for each reason whose value is true."""
    for reason, applies in reasons.items():
        if applies:
            yield COMPOSES.fail(f"`{field}` cannot be used: {reason}.", field=field)
