"""Storing a verdict beside the exported model, for runs that start from it."""

from typing import Any

from expspec.record.lineage import keep_verdict
from expspec.record.names import MODEL
from expspec.spec.loader import Contract
from expspec.verify.context import RunContext


def leave_verdict(context: RunContext, verdict: str) -> None:
    """Keep the verdict for the run's descendants. One under a stricter or a laxer contract is none on the run."""
    if context.record.finished and _judged_by(context.contract) == _judged_by(context.launched.contract):
        keep_verdict(context.run_dir / MODEL, verdict)


def _judged_by(contract: Contract) -> dict[str, Any]:
    """The fields on which a verdict depends. A spec that is given without its site's target file has the same."""
    decisive = ("expect.", "policy", "eval.", "stack.", "train.save_every", "target.vllm.max_logprob_gap")
    return {
        path: entry.value
        for path, entry in contract.entries.items()
        if not entry.is_default and (entry.kind == "experiment" or path.startswith(decisive))
    }
