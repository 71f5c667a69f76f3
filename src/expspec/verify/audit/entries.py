"""One line of a trainer's log, whichever trainer and version spelled it."""

import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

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


@dataclass(slots=True)
class Entry:
    """None: not logged. The gradient norm and learning rate are the last step's; the rest are means over `span` steps.

    `flat_groups` is the share of groups whose rewards are all equal. `runtime` marks the summary at the end of a run.
    """

    step: int = -1
    span: int = 1
    total: float | None = None
    loss: float | None = None
    grad_norm: float | None = None
    learning_rate: float | None = None
    reward: float | None = None
    reward_std: float | None = None
    flat_groups: float | None = None
    truncated: float | None = None
    tool_failures: float | None = None
    kl: float | None = None
    entropy: float | None = None
    accuracy: float | None = None
    runtime: float | None = None

    @property
    def metrics(self) -> dict[str, Any]:
        return {"mean_token_accuracy": self.accuracy}

    @property
    def has_rewards(self) -> bool:
        return self.reward_std is not None or self.flat_groups is not None

    @property
    def is_training(self) -> bool:
        return self.runtime is None and (self.loss is not None or self.grad_norm is not None)

    def absorb(self, other: "Entry") -> None:
        for item in fields(self):
            if (value := getattr(other, item.name)) is not None:
                setattr(self, item.name, value)


@dataclass
class Log:
    """`entries` are those of training steps, in order. `state` holds the other keys of a trainer_state.json.

    `numbered` is false where the file gives no steps, as in a console's output.
    """

    path: Path
    entries: list[Entry] = field(default_factory=list)
    summary: Entry | None = None
    state: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    planned: int | None = None
    numbered: bool = True
    damaged: list[int] = field(default_factory=list)

    @property
    def has_rewards(self) -> bool:
        return any(entry.has_rewards for entry in self.entries) or bool(self.summary and self.summary.has_rewards)


def entry_of(values: Mapping[Any, Any]) -> Entry | None:
    """The entry that a logged mapping stands for, or None where it holds nothing that is judged."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        if (name := _field_of(key)) is None:
            continue
        if name == "step" and isinstance(value, str) and "/" in value:
            value, _, total = value.partition("/")
            found["total"] = number(total)
        # TRL writes null where no reward function returned a number.
        found[name] = math.nan if value is None and name == "reward_std" else number(value)
    step = found.pop("step", None)
    if not found:
        return None
    return Entry(int(step) if step is not None and 0 <= step < 2**53 else -1, **found)


def number(value: Any) -> float | None:
    """A logged number, also where it was written as text, as `tensor(0.5)` or with a decimal comma."""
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
