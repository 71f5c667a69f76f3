"""Checks that saved weights are complete, finite and loadable, and differ from those that training started from."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.verify.weights.adapter import check_adapter
from expspec.verify.weights.checksums import check_export, check_sums
from expspec.verify.weights.evidence import WeightEvidence, progress_bar
from expspec.verify.weights.merged import check_merge
from expspec.verify.weights.model import check_model
from expspec.verify.weights.movement import update_size
from expspec.verify.weights.stopping import check_stop_tokens
from expspec.weights.folder import is_adapter

__all__ = ["WeightEvidence", "check_export", "check_merge", "check_sums", "check_weights"]


def check_weights(
    model: Path,
    base: Path | None,
    *,
    start_adapter: Path | None = None,
    progress: bool = False,
    guess_trainable: bool = False,
) -> WeightEvidence:
    """Check the full model or LoRA adapter in `model`. A damaged file gives a finding, never an exception.

    `start_adapter` is the adapter that training continued from, if any. `guess_trainable` is for a run whose record
    does not say which tensors were trainable.
    """
    try:
        with progress_bar("Comparing weights", progress) as bar, _without_garbage_collection():
            if is_adapter(model):
                from expspec.verify.weights.adapter_loading import check_adapter_loads

                evidence = check_adapter(model, base, start_adapter, bar)
                evidence = replace(evidence, findings=check_adapter_loads(model, base, evidence.findings))
            else:
                evidence = check_model(model, base, bar, guess=guess_trainable)
    except RuleViolation as violation:
        return WeightEvidence(list(violation.findings))
    return replace(evidence, findings=[*evidence.findings, *update_size(evidence), *check_stop_tokens(model, base)])


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector would scan the several objects of each tensor again and again, and they form no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
