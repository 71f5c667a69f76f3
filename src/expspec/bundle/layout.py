"""Checking that a resume splits the batch as its checkpoints did, or may do otherwise."""

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.plan.batch import Batch
from expspec.plan.expectations import RESUMABLE
from expspec.plan.micro_batch import OUT_OF_MEMORY, is_smaller_split, obstacle
from expspec.plan.plan import Plan
from expspec.record.events import Stop
from expspec.record.reader import Record
from expspec.spec.loader import Contract


def check_layout(record: Record, before: Plan, contract: Contract, batch: Batch) -> list[Finding]:
    """Raises RuleViolation for another layout, except a smaller micro-batch after memory ran out, which warns."""
    has_same_strategy = before.spec.target.strategy == contract.spec.target.strategy
    if has_same_strategy and before.batch == batch:
        return []
    message = (
        f"The checkpoints were saved with {before.batch.replicas} data-parallel ranks, a micro-batch size of "
        f"{before.batch.micro} and {before.spec.target.strategy}. Changing these changes the data order and the "
        "random state."
    )
    fix = "Resume with the same world size, micro-batch size and strategy."
    if has_same_strategy and is_smaller_split(before.batch, batch):
        if key := obstacle(contract.spec):
            message = f"With `trl.{key}`, a smaller micro-batch size would change the rows of each step."
        elif _ran_out_of_memory(record):
            message = (
                f"After running out of memory, the run continues with a micro-batch size of {batch.micro} instead of "
                f"{before.batch.micro}. The global batch and its rows stay the same."
            )
            fix = "Rounding and dropout differ, so the weights will not be bit-identical to an uninterrupted run's."
            details = {"expected": before.batch.micro, "observed": batch.micro}
            return [RESUMABLE.warn(message, fix=fix, field="target.micro_batch_size", **details)]
        else:
            fix += " A smaller micro-batch is accepted after an out-of-memory error."
    raise RuleViolation(*contract.located([RESUMABLE.fail(message, fix=fix, field="target")]))


def _ran_out_of_memory(record: Record) -> bool:
    return any(OUT_OF_MEMORY.search(stop.message) for segment in record.segments for stop in segment.events(Stop))
