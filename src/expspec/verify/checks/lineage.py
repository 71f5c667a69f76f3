"""What the run descends from, as the job recorded it, against the contract's policy."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from expspec.core.errors import Refusal
from expspec.plan.policy import POLICY_DECIDED, Subject, lineage_table, policy_findings, unverified_ancestors
from expspec.record.events import Lineage
from expspec.record.lineage import keep_verdict, read_lineage
from expspec.record.names import MODEL
from expspec.sources.lineage import data_of, model_sources
from expspec.spec.loader import Contract
from expspec.verify.case import Case, Result, check


@check(order=40)
def lineage_allowed(case: Case) -> Iterator[Result]:
    policy, launched = case.spec.policy, case.launched.contract
    try:
        run = read_lineage(case.run_dir) if case.record.last(Lineage) else None
    except Refusal as refusal:
        yield from refusal.findings
        return
    if run is None:
        if policy:
            message = "The record has no lineage to hold to the policy."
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


def leave_verdict(case: Case, verdict: str) -> None:
    """Keep the verdict for the run's descendants. One under a stricter or a laxer contract is none on the run."""
    if case.record.finished and _judged_by(case.contract) == _judged_by(case.launched.contract):
        keep_verdict(case.run_dir / MODEL, verdict)


def _judged_by(contract: Contract) -> dict[str, Any]:
    """The fields on which a verdict depends. A spec that is given without its site's target file has the same."""
    decisive = ("expect.", "policy", "eval.", "stack.", "train.save_every", "target.vllm.max_logprob_gap")
    return {
        path: entry.value
        for path, entry in contract.entries.items()
        if not entry.is_default and (entry.kind == "experiment" or path.startswith(decisive))
    }
