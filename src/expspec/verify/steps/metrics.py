"""Parsing logged metrics, whose names and number formats differ between trainers and versions."""

import math
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from expspec.record.series import RewardStats, SeriesStep

COPIED_GROUPS = "completions/copied_groups"
SAME_ANSWER = "completions/most_common_share"
ANSWER_ID = "completions/most_common_id"

# The keys of a `Row`, each with the names under which TRL, ms-swift, LLaMA-Factory, verl and expspec log it.
_SPELLINGS = {
    "step": ("step", "global_step", "current_steps", "global_step/max_steps", "training/global_step"),
    "total": ("max_steps", "total_steps"),
    "runtime": ("train_runtime",),
    "held_out_loss": ("eval_loss", "eval/loss", "validation_loss", "val_loss", "val/loss"),
    "loss": ("loss", "training_loss", "actor/pg_loss", "loss/policy_avg", "ppo/loss/policy"),
    "grad_norm": ("grad_norm", "actor/grad_norm"),
    "learning_rate": ("learning_rate", "lr", "ppo/learning_rate"),
    "rounded_rate": ("actor/lr",),
    "reward": ("reward", "critic/score/mean", "objective/scores", "ppo/mean_scores", "env/reward_mean"),
    "reward_std": ("reward_std", "ppo/std_scores", "env/reward_std"),
    "max_reward": ("critic/score/max",),
    "min_reward": ("critic/score/min",),
    "max_advantage": ("critic/advantages/max",),
    "flat_groups": ("frac_reward_zero_std",),
    "truncated": ("completions/clipped_ratio", "response_clip_ratio", "response_length/clip_ratio"),
    "length": ("completions/mean_length", "completion_length", "response_length/mean", "tokens/responses_len_mean"),
    "tool_failures": ("tools/failure_frequency",),
    "kl": ("kl", "actor/kl_loss", "actor/reward_kl_penalty", "critic/kl"),
    "sequence_kl": ("objective/kl",),
    "entropy": (
        "entropy",
        "entropy/mean",
        "actor/entropy",
        "actor/entropy_loss",
        "policy/entropy_avg",
        "ppo/policy/entropy",
    ),
    "accuracy": ("mean_token_accuracy", "token_acc", "acc"),
    "logprob_gap": ("sampling/sampling_logp_difference/mean",),
    "importance_ratio": ("sampling/importance_sampling_ratio/mean", "rollout_corr/rollout_is_mean"),
    "margin": ("rewards/margins",),
    "copied_groups": (COPIED_GROUPS,),
    "same_answer": (SAME_ANSWER,),
    "answer_id": (ANSWER_ID,),
}
_FIELDS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_STEP_FIELDS = frozenset(SeriesStep._fields)

# TRL logged a function's mean as `rewards/NAME` before it had `rewards/NAME/mean` and `rewards/NAME/std`.
_REWARD = re.compile(r"(?:train/)?rewards/(.+?)(?:/(mean|std|weight))?", re.IGNORECASE)
# Under `rewards/`, preference trainers log statistics, and forks of TRL log further ones for each function.
_NOT_A_REWARD = re.compile(r"(chosen|rejected|accuracies|margins)(_.*)?|.*/(min|max|median|var|count)", re.IGNORECASE)
_WRAPPER = re.compile(r"^(tensor|np\.[a-z]+\d+)\(")
MAX_STEP = 2**53


class Row(dict[str, float]):
    """One log entry while it is being read, with the keys of `_SPELLINGS`, and `mean/REWARD` and so on."""


def parse_row(values: Mapping[Any, Any]) -> Row:
    """The known metrics of a logged mapping. Other keys are dropped."""
    row = Row()
    for key, value in values.items():
        if (name := field_of(key)) is None:
            continue
        if name == "step" and isinstance(value, str) and "/" in value:
            value, _, total = value.partition("/")
            if planned := positive_int(total):
                row["total"] = float(planned)
        # TRL writes null if no reward function returned a number.
        abstained = value is None and (name == "reward_std" or name.startswith("mean/"))
        parsed = math.nan if abstained else number(value)
        if parsed is None:
            continue
        if name != "step":
            row[name] = parsed
        elif 0 <= parsed < MAX_STEP:
            row[name] = int(parsed)
    return row


def is_training(row: Row) -> bool:
    """Whether the row describes a training step, and not only an evaluation or the end of the run."""
    return "loss" in row or "grad_norm" in row or "reward" in row


def step_of(row: Row, span: int = 1) -> SeriesStep:
    values: dict[str, Any] = {"step": 0, "span": span, **row}
    if not values.keys() <= _STEP_FIELDS:
        values = {name: value for name, value in values.items() if name in _STEP_FIELDS}
        values = _derived(row) | values
    return SeriesStep(**values)


def _derived(row: Row) -> dict[str, Any]:
    """The fields of a step that the row holds in another form."""
    values: dict[str, Any] = {}
    names = [key.removeprefix("mean/") for key in row if key.startswith("mean/")]
    if names:
        values["rewards"] = {
            name: RewardStats(row[f"mean/{name}"], row.get(f"std/{name}"), row.get(f"weight/{name}", 1.0))
            for name in names
        }
    # verl prints three decimals, so its usual rates read as 0.
    if row.get("rounded_rate"):
        values["learning_rate"] = row["rounded_rate"]
    if "max_reward" in row and row["max_reward"] == row.get("min_reward"):
        values["reward_std"] = 0.0
    # Advantages are centred, so if the largest is 0 they all are.
    if row.get("max_advantage") == 0:
        values["flat_groups"] = 1.0
    return values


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
        value = _WRAPPER.sub("", value.strip()).partition(", ")[0].rstrip(")").replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


@lru_cache(maxsize=4096)
def field_of(key: Any) -> str | None:
    """The key of a `Row` for a logged name, or None if no rule reads that metric."""
    text = unicodedata.normalize("NFKC", str(key)).strip()
    text = re.sub(r"\s*/\s*", "/", text)  # a notebook's table has `rewards / NAME / mean`
    if name := _FIELDS.get(text.lower().removeprefix("train/").replace(" ", "_")):
        return name
    if (reward := _REWARD.fullmatch(text)) and not _NOT_A_REWARD.fullmatch(reward[1]):
        return f"{(reward[2] or 'mean').lower()}/{reward[1]}"
    return None
