"""Checks of a run's recorded lineage against the spec's `policy`."""

from collections.abc import Iterator
from dataclasses import replace

from expspec.core.errors import RuleViolation
from expspec.features.lineage.policy import (
    POLICY_DECIDED,
    Subject,
    lineage_table,
    policy_findings,
    unverified_ancestors,
)
from expspec.record.events import Lineage
from expspec.record.lineage import read_lineage
from expspec.sources.lineage import data_of, model_sources
from expspec.verify.context import Result, RunContext, check


@check(order=42)
def lineage_allowed(context: RunContext) -> Iterator[Result]:
    policy, launched = context.spec.policy, context.launched.contract
    try:
        run = read_lineage(context.run_dir) if context.record.last(Lineage) else None
    except RuleViolation as violation:
        yield from violation.findings
        return
    if run is None:
        if policy:
            message = "The record has no lineage to check against the policy."
            yield POLICY_DECIDED.unverified(message, fix="Launch the run again.", field="policy")
        return
    parents = dict(zip(model_sources(launched), run.parents, strict=False))
    subject = Subject(parents, dict(zip(data_of(launched, {}), run.data, strict=False)))
    yield from unverified_ancestors(subject)
    if policy:
        yield from policy_findings(policy, subject, undecided="unverified")
    if any(parent.model.parents for parent in run.parents):
        yield lineage_table(run)
    yield {"lineage": replace(run, verdict=None).to_json()}
