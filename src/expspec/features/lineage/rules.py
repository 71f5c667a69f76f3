"""Validation of the lineage that a run would have: its ancestors' verdicts, roles and `policy`."""

from collections.abc import Iterator

from expspec.core.findings import Finding, Table
from expspec.features.lineage.policy import Subject, lineage_table, policy_findings, unverified_ancestors
from expspec.plan.context import ValidationContext, check
from expspec.record.lineage import LINEAGE_INTACT
from expspec.sources.lineage import model_sources, trace


@check
def lineage_allowed(context: ValidationContext) -> Iterator[Finding | Table]:
    traced = trace(context.contract, context.inputs)
    subject = Subject(traced.parents, traced.data, traced.unread)
    yield from traced.findings
    yield from unverified_ancestors(subject)
    for field, source in model_sources(context.contract).items():
        declared, model = source.lineage and source.lineage.role, traced.parents[field].model
        if declared and declared != model.role:
            message = f"{model.name} was trained with the role `{model.role}`, not `{declared}`."
            yield LINEAGE_INTACT.fail(message, fix="Remove `role`.", field=f"{field}.lineage.role")
    if context.spec.policy:
        yield from policy_findings(context.spec.policy, subject, undecided="fail")
    if any(parent.model.parents for parent in traced.parents.values()):
        yield lineage_table(traced.run)
