"""Reading the settings of a run that expspec did not launch from its log and adapter config."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.record.series import Series
from expspec.verify.audit.layout import locate
from expspec.verify.steps.from_log import read_log
from expspec.verify.steps.metrics import positive_int
from expspec.verify.steps.statistics import finite
from expspec.weights.folder import ADAPTER_CONFIG, is_adapter, read_json

_LORA_FIELDS = {"r": "lora.rank", "lora_alpha": "lora.alpha", "lora_dropout": "lora.dropout"}


def logged_settings(run_dir: Path) -> dict[str, Any]:
    """The settings by spec field, plus `peak_learning_rate`, the highest logged rate. Unreadable files are skipped.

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


def _from_log(log: Series) -> dict[str, Any]:
    supervised = any(entry.accuracy is not None for entry in (*log.steps[:1], log.summary) if entry)
    finished = log.steps_taken == log.planned_steps
    return {
        "method": "grpo" if log.has_rewards else "sft" if supervised else None,
        "train.steps": log.planned_steps,
        # A fraction of an epoch is rounded up to a whole step, so only a whole number is certain.
        "train.epochs": positive_int(log.epochs) if finished else None,
        "train.save_every": log.save_steps,
        "peak_learning_rate": max(finite(entry.learning_rate for entry in log.steps), default=None),
    }
