"""Storing a verdict beside the exported model, for runs that start from it."""

from typing import Any

from expspec.record.lineage import keep_verdict
from expspec.record.names import MODEL
from expspec.spec.loader import Contract
from expspec.verify.context import RunContext


def store_verdict(context: RunContext, verdict: str) -> None:
    """Store the verdict, unless it was reached under a different spec than the launched one."""
    if context.record.finished and _verdict_fields(context.contract) == _verdict_fields(context.launched.contract):
        keep_verdict(context.run_dir / MODEL, verdict)


def _verdict_fields(contract: Contract) -> dict[str, Any]:
    """The fields that affect a verdict. A site's target file changes none of them."""
    decisive: tuple[str, ...] = ("expect.", "policy", "eval.", "stack.", "train.save_every")
    decisive += ("target.vllm.max_logprob_gap", "target.vllm.check_sync")
    return {
        path: entry.value
        for path, entry in contract.entries.items()
        if not entry.is_default and (entry.kind == "experiment" or path.startswith(decisive))
    }
