"""Converting a recipe's rewards. A name is looked up in the recipe's own code, and never guessed."""

import re
from typing import Any

from expspec.core.text import display_path, join_words, pluralize
from expspec.recipes.inputs import as_list, non_empty, source_of
from expspec.recipes.recipe import SWIFT
from expspec.recipes.registry import Registered, find_rewards
from expspec.recipes.translation import Translation
from expspec.spec import trl_keys

# What TRL's own script passes to this reward.
_SCRIPT_ARGUMENTS = {"get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256}}


def translate_rewards(draft: Translation) -> None:
    recipe = draft.recipe
    weights_key = recipe.pending.get("reward_weights")
    entries = as_list(recipe.take("reward_funcs", "grpo.rewards", []))
    weights = as_list(recipe.take("reward_weights", "grpo.rewards", []))
    if model := recipe.text("reward_model_name_or_path", "grpo.rewards"):
        entries = [{"model": model}, *entries]
    if not entries:
        entries = [f"reward_{number}" for number in range(1, len(weights) + 1)] or ["reward"]
        message = "The recipe names no reward, so the rewards must be in its script."
        draft.assume("grpo.rewards", message, "List the script's functions under `grpo.rewards`.")
        found = None
    else:
        names = [str(entry.get("name") if isinstance(entry, dict) else entry) for entry in entries]
        found = {} if recipe.tool == SWIFT else find_rewards(recipe, [name for name in names if _is_key(name)])
    if weights_key and weights and len(weights) != len(entries):
        raise weights_key.violation(
            f"The recipe has {pluralize(len(weights), 'weight')} for {pluralize(len(entries), 'reward')}."
        )
    rewards, unknown = [], []
    for index, entry in enumerate(entries):
        named = entry if isinstance(entry, dict) else {"name": entry}
        weight, name = weights[index] if weights else named.get("weight", 1), str(named.get("name"))
        reward = _reward(draft, named, (found or {}).get(name))
        if reward is None:
            reward = {"function": f"rewards.py:{_identifier(name)}"}
            unknown.append(name)
        rewards.append(reward | ({} if weight == 1 else {"weight": weight}))
        if others := sorted(named.keys() - {"name", "weight", "model"}):
            message = f"The recipe also gives this reward {join_words(others, 'and')}, which the spec does not."
            draft.assume(f"grpo.rewards.{index}", message, "Pass them in `args`.")
    draft.set("grpo.rewards", rewards)
    if unknown and found is not None:
        _say_placeholders(draft, unknown, found)


def _is_key(name: str) -> bool:
    """Whether a name is a key into a script's own table of rewards."""
    return name not in trl_keys.table()["rewards"] and not re.search(r"[./]", name) and name != "None"


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", name)


def _reward(draft: Translation, entry: dict[str, Any], found: Registered | None) -> dict[str, Any] | None:
    name = str(entry.get("name"))
    if "model" in entry or "/" in name:
        return {"model": source_of(draft, str(entry.get("model", name)))}
    if name in trl_keys.table()["rewards"]:
        return {"builtin": name} | non_empty(args=_SCRIPT_ARGUMENTS.get(name))
    module, _, function = name.rpartition(".")
    if module:
        file = module.replace(".", "/")
        file += "/__init__.py" if draft.recipe.locate(f"{file}/__init__.py").is_file() else ".py"
        return {"function": f"{draft.relative_to_spec(file)}:{_identifier(function)}"}
    if found is None or found.function is None:
        return None
    for key in found.keys:
        draft.recipe.take(key, "grpo.rewards")
    return {"function": f"{draft.relative_path(found.file)}:{found.function}"} | non_empty(args=found.arguments)


def _say_placeholders(draft: Translation, names: list[str], found: dict[str, Registered]) -> None:
    listed = join_words((f"`{name}`" for name in names), "and")
    message = f"Only the recipe's code says which function stands for {listed}, so `rewards.py` is a placeholder."
    fix = "Write each `function` as `file.py:name`, or import the recipe inside a clone of its repository."
    if draft.recipe.tool == SWIFT:
        fix = (
            "Write each as a function for TRL. ms-swift passes a completion as text, and TRL as a list of one message."
        )
    elif places := [f"{display_path(found[name].file)}:{found[name].line}" for name in names if name in found]:
        fix = f"See {join_words(places, 'and')}, and write each `function` as `file.py:name`, with its `args`."
    draft.assume("grpo.rewards", message, fix)
