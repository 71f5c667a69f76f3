"""Parsing logged metrics, whose names and number formats differ between trainers and versions."""

import math
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

# The fields of `SeriesStep`, plus `total` and `runtime`, each with the names under which trainers log it.
_SPELLINGS = {
    "step": ("step", "global_step", "current_steps", "global_step/max_steps"),
    "total": ("max_steps", "total_steps"),
    "loss": ("loss", "training_loss"),
    "grad_norm": ("grad_norm",),
    "learning_rate": ("learning_rate", "lr"),
    "reward": ("reward",),
    "reward_std": ("reward_std",),
    "flat_groups": ("frac_reward_zero_std",),
    "truncated": ("completions/clipped_ratio", "response_clip_ratio"),
    "tool_failures": ("tools/failure_frequency",),
    "kl": ("kl",),
    "entropy": ("entropy",),
    "accuracy": ("mean_token_accuracy", "token_acc", "acc"),
    "runtime": ("train_runtime",),
}
_FIELDS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
MAX_STEP = 2**53


class Row(dict[str, float]):
    """One log entry while it is being read, with the keys of `_SPELLINGS`."""


def parse_row(values: Mapping[Any, Any]) -> Row:
    """The known metrics of a logged mapping. Other keys are dropped."""
    row = Row()
    for key, value in values.items():
        if (name := _field_of(key)) is None:
            continue
        if name == "step" and isinstance(value, str) and "/" in value:
            value, _, total = value.partition("/")
            if planned := positive_int(total):
                row["total"] = float(planned)
        # TRL writes null if no reward function returned a number.
        parsed = math.nan if value is None and name == "reward_std" else number(value)
        if parsed is None:
            continue
        if name != "step":
            row[name] = parsed
        elif 0 <= parsed < MAX_STEP:
            row[name] = int(parsed)
    return row


def positive_int(value: Any) -> int | None:
    """A logged count, or None if the value is not a whole number above 0."""
    value = number(value)
    return int(value) if value is not None and 1 <= value < MAX_STEP and value.is_integer() else None


def number(value: Any) -> float | None:
    """Parse a logged number, which may be a string such as `tensor(0.5)` or `0,5`. None if it is not a number."""
    if type(value) is float:
        return value
    if isinstance(value, str):
        value = value if value.isascii() else unicodedata.normalize("NFKC", value).replace("−", "-")
        value = value.strip().removeprefix("tensor(").partition(", ")[0].rstrip(")").replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


@lru_cache(maxsize=4096)
def _field_of(key: Any) -> str | None:
    return _FIELDS.get(unicodedata.normalize("NFKC", str(key)).strip().lower().removeprefix("train/").replace(" ", "_"))
