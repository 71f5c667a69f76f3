"""Write src/expspec/spec/trl_table.json from the installed TRL's config classes and rewards."""

import dataclasses
import enum
import inspect
import json
import types
import typing
from importlib.metadata import version
from pathlib import Path

import trl.rewards
from trl import GRPOConfig, SFTConfig

TABLE = Path(__file__).resolve().parents[1] / "src/expspec/spec/trl_table.json"

# Choices that TRL tests for deep in its trainer and declares nowhere.
CHOICES = {
    "importance_sampling_level": ["sequence", "token"],
    "multi_objective_aggregation": ["normalize_then_sum", "sum_then_normalize"],
    "vllm_importance_sampling_mode": ["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"],
    "vllm_model_impl": ["transformers", "vllm"],
    "pad_to_multiple_of": ["auto"],
}


def describe(annotation: typing.Any, choices: typing.Iterable[str] = ()) -> dict[str, list[str]]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    names, values = set(), set(choices)
    for option in typing.get_args(annotation) if is_union else [annotation]:
        kind = typing.get_origin(option) or option
        if kind is typing.Literal:
            names |= {type(value).__name__ for value in typing.get_args(option)}
        elif isinstance(kind, type) and issubclass(kind, enum.Enum):
            names.add("str")
            values |= {member.value for member in kind}
        elif kind in (bool, int, float, str, dict, list, type(None)):
            names.add("null" if kind is type(None) else kind.__name__)
    return {"types": sorted(names)} | ({"choices": sorted(values)} if values else {})


def config_keys(config: type) -> dict[str, typing.Any]:
    return {
        field.name: describe(field.type, field.metadata.get("choices") or CHOICES.get(field.name, ()))
        for field in dataclasses.fields(config)
        if field.init
    }


def reward(function: typing.Callable) -> dict[str, typing.Any]:
    """A `get_…` function makes a reward from its arguments; any other is the reward, and may need data columns."""
    factory = function.__name__.startswith("get_")
    arguments = [p for p in own_parameters(function) if factory or p.default is not p.empty]
    made = function(**{p.name: 1 for p in arguments if p.default is p.empty}) if factory else function
    return {
        "factory": factory,
        "args": {p.name: describe(p.annotation) | {"required": p.default is p.empty} for p in arguments},
        "columns": [p.name for p in own_parameters(made) if p.default is p.empty],
    }


def own_parameters(function: typing.Callable) -> list[inspect.Parameter]:
    from_trainer = ("completions", "completion_ids", "log_extra", "kwargs")
    return [p for p in inspect.signature(function).parameters.values() if p.name not in from_trainer]


def table() -> dict[str, typing.Any]:
    rewards = (getattr(trl.rewards, name) for name in sorted(trl.rewards.__all__))
    return {
        "versions": {package: version(package) for package in ("trl", "transformers")},
        "sft": config_keys(SFTConfig),
        "grpo": config_keys(GRPOConfig),
        "rewards": {function.__name__: reward(function) for function in rewards if inspect.isfunction(function)},
    }


def as_text(content: dict[str, typing.Any]) -> str:
    """One key a line, so that an upgrade of TRL makes a readable diff."""
    parts = []
    for name, entries in content.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
        parts.append(f' "{name}": {{\n{lines}\n }}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(as_text(table()))
