"""What saved weights prove: that they are whole and finite, and that they differ from where training started."""

from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.verify.weights.adapter import judge_adapter
from expspec.verify.weights.checksums import check_export, check_sums
from expspec.verify.weights.evidence import WeightEvidence, progress_bar
from expspec.verify.weights.merged import judge_merge
from expspec.verify.weights.model import judge_model
from expspec.weights.folder import is_adapter

__all__ = ["WeightEvidence", "check_export", "check_sums", "judge_merge", "judge_weights"]


def judge_weights(
    model: Path, base: Path | None, *, start_adapter: Path | None = None, progress: bool = False
) -> WeightEvidence:
    """Judge the full model or LoRA adapter in `model`. Damage becomes a finding, never an exception.

    `start_adapter` is the adapter that training continued from, where it did.
    """
    try:
        with progress_bar("Comparing weights", progress) as bar:
            if is_adapter(model):
                return judge_adapter(model, base, start_adapter, bar)
            return judge_model(model, base, bar)
    except RuleViolation as violation:
        return WeightEvidence(list(violation.findings))
