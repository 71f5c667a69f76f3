"""The settings that a run's own files state for certain, by their paths in a spec."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.verify.audit.entries import Log, number
from expspec.verify.audit.layout import locate
from expspec.verify.audit.logs import read_log, whole
from expspec.verify.audit.statistics import finite
from expspec.weights.folder import ADAPTER_CONFIG, is_adapter, read_json

# The default of transformers and of every trainer built on it. A run's own value is only in a pickle.
USUAL_MAX_GRAD_NORM = 1.0

_LORA_FIELDS = {"r": "lora.rank", "lora_alpha": "lora.alpha", "lora_dropout": "lora.dropout"}


def logged_settings(run_dir: Path) -> dict[str, Any]:
    """Spec fields and their values, and `peak_learning_rate`, the highest logged rate. Unreadable files state nothing.

    `train.steps` is the number of steps that the trainer planned, whether it was set or followed from epochs.
    `train.epochs` is the number of epochs that a finished run went through, whichever of the two was set.
    """
    layout = locate(run_dir)
    settings: dict[str, Any] = {}
    if layout.log:
        with suppress(RuleViolation):
            settings |= _from_log(read_log(layout.log, layout.step))
    if layout.weights and is_adapter(layout.weights):
        with suppress(RuleViolation):
            config = read_json(layout.weights / ADAPTER_CONFIG)
            settings |= {field: config.get(key) for key, field in _LORA_FIELDS.items()}
    return {field: value for field, value in settings.items() if value is not None}


def clipping_norm(log: Log) -> float | None:
    """The norm at which gradients were clipped. ms-swift writes its arguments beside the log."""
    with suppress(RuleViolation):
        if (norm := number(read_json(log.path.with_name("args.json")).get("max_grad_norm"))) is not None:
            return norm
    return USUAL_MAX_GRAD_NORM


def _from_log(log: Log) -> dict[str, Any]:
    supervised = any(entry.accuracy is not None for entry in (*log.entries[:1], log.summary) if entry)
    epochs = number(log.state.get("epoch"))
    finished = log.planned is not None and log.steps == log.planned
    return {
        "method": "grpo" if log.has_rewards else "sft" if supervised else None,
        "train.steps": log.planned,
        # A fraction of an epoch is rounded up to a whole step, so only a whole number is certain.
        "train.epochs": whole(epochs) if finished else None,
        "train.save_every": whole(log.state.get("save_steps")),
        "peak_learning_rate": max(finite(entry.learning_rate for entry in log.entries), default=None),
    }
