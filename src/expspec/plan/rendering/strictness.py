"""When a refusal of the rendered rows is only a warning."""

from dataclasses import replace

from expspec.core.findings import Finding
from expspec.plan.context import ValidationContext


def softened(context: ValidationContext, finding: Finding) -> Finding:
    """A run that began before these rules must be able to finish, and a user's trainer may tokenize in its own way."""
    is_lenient = context.is_under_way or context.spec.trainer is not None
    return replace(finding, status="warn") if is_lenient and finding.status == "fail" else finding
