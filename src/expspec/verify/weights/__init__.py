"""Checks that saved weights are complete, finite, and different from those that training started from."""

from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.verify.weights.adapter import check_adapter
from expspec.verify.weights.checksums import check_export, check_sums
from expspec.verify.weights.evidence import WeightEvidence, progress_bar
from expspec.verify.weights.merged import check_merge
from expspec.verify.weights.model import check_model
from expspec.weights.folder import is_adapter

__all__ = ["WeightEvidence", "check_export", "check_merge", "check_sums", "check_weights"]


def check_weights(
    model: Path, base: Path | None, *, start_adapter: Path | None = None, progress: bool = False
) -> WeightEvidence:
    """Check the full model or LoRA adapter in `model`. A damaged file gives a finding, never an exception.

    `start_adapter` is the adapter that training continued from, if any.
    """
    try:
        with progress_bar("Comparing weights", progress) as bar:
            if is_adapter(model):
                return check_adapter(model, base, start_adapter, bar)
            return check_model(model, base, bar)
    except RuleViolation as violation:
        return WeightEvidence(list(violation.findings))
