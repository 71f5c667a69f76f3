"""The part of an audit that looks at the weights before the last ones: in the record, or in the checkpoints."""

from pathlib import Path
from typing import TYPE_CHECKING

from expspec.core.findings import Finding
from expspec.verify.audit.layout import Layout, was_launched
from expspec.verify.weights.checkpoints import check_checkpoints, checkpoints_in

if TYPE_CHECKING:
    from expspec.record.reader import Record


def weight_history(layout: Layout) -> list[Finding]:
    """For a checkpoint, only what happened up to its step counts."""
    if layout.record and was_launched(layout.record):
        from expspec.verify.checks.weights import weight_health

        return list(weight_health(layout.record, layout.step))
    folders = checkpoints_in(_run_folder(layout))
    return list(check_checkpoints({step: path for step, path in folders.items() if step <= (layout.step or step)}))


def was_watched(record: "Record") -> bool:
    """Whether the job recorded which of its tensors moved."""
    from expspec.record.events import WeightState

    return record.last(WeightState) is not None


def _run_folder(layout: Layout) -> Path:
    return layout.weights.parent if layout.weights and layout.step is not None else layout.root
