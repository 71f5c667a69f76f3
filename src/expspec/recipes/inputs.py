"""Converting a recipe's model, data, prompt and rewards."""

import hashlib
import os
import re
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path, join_words, pluralize
from expspec.recipes.recipe import IMPORTABLE, Key
from expspec.recipes.translation import Translation
from expspec.sources.readers.files import format_of
from expspec.spec import trl_keys

_FOLDERS = ("model", "models", "data", "datasets", "output", "outputs", "checkpoints", "runs")
_FILE_LOADERS = ("json", "csv", "parquet")
_COLUMNS = {"dataset_prompt_column": "prompt", "dataset_text_field": "text"}
# What TRL's own script passes to this reward.
_SCRIPT_ARGUMENTS = {"get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256}}
_SIMILAR_BUILTINS = {
    "accuracy": "accuracy_reward",
    "format": "think_format_reward",
    "cosine": "get_cosine_scaled_reward",
    "repetition_penalty": "get_repetition_penalty_reward",
    "soft_overlong_punishment": "get_soft_overlong_punishment",
}


def translate_model(draft: Translation) -> None:
    recipe = draft.recipe
    name = recipe.text("model_name_or_path", "model")
    if name is None:
        raise _missing_key(draft, "model", "model_name_or_path")
    source = _source(draft, name)
    if "path" in source:
        recipe.drop("model_revision", "A local model is pinned by its hash.")
    elif (revision := recipe.text("model_revision", "model.revision")) not in (None, "main"):
        source["revision"] = revision
    draft.set("model", source)
    if recipe.peek("tokenizer_name_or_path", name) == name:
        recipe.take("tokenizer_name_or_path", "model")
    reason = "The model's own tokenizer is used. For another model's chat template, set `chat_template`."
    recipe.drop("tokenizer_name_or_path", reason, affects_training=True)


def translate_texts(draft: Translation) -> None:
    """Move an inline prompt or chat template, exactly as it is, to a pinned file beside the spec."""
    texts = (("system_prompt", "prompt", "prompt.txt"), ("chat_template", "chat_template", "template.jinja"))
    for name, to, suffix in texts:
        if (text := draft.recipe.text(name, to)) is not None:
            path, content = draft.out.with_name(f"{draft.out.stem}.{suffix}"), text.encode()
            draft.files[path] = content
            draft.set(to, {"path": path.name, "sha256": hashlib.sha256(content).hexdigest(), "bytes": len(content)})
    if "chat_template" in draft.spec:
        draft.recipe.drop("chat_template_path", "The inline `chat_template` overrides it.")
    elif str(draft.recipe.peek("chat_template_path")).endswith((".jinja", ".j2")):
        draft.set(
            "chat_template", {"path": draft.relative_to_spec(draft.recipe.take("chat_template_path", "chat_template"))}
        )
    reason = "Cloning another model's template also adds its tokens. Save the template, and set `chat_template`."
    draft.recipe.drop("chat_template_path", reason, affects_training=True)


def translate_data(draft: Translation) -> None:
    recipe = draft.recipe
    held_out = None
    if mixture := recipe.pending.get("datasets") or recipe.pending.get("dataset_mixer"):
        parts = _mixer(draft, mixture) if isinstance(mixture.value, dict) else _mixture(draft, mixture)
        for name in ("dataset_name", "dataset_config", "dataset_train_split"):
            recipe.drop(name, "The mixture overrides it.")
    elif named := recipe.text("dataset_name", "data.train"):
        dataset = _source(draft, named) | _non_empty(subset=recipe.text("dataset_config", "data.train.subset"))
        split = recipe.text("dataset_train_split", "data.train.split")
        parts = [dataset | _non_empty(split=None if split == "train" else split)]
        held_out = None if format_of(named) else dataset
    else:
        raise _missing_key(draft, "data", "dataset_name")
    columns = {ours: recipe.text(name, "data.train.columns") for name, ours in _COLUMNS.items()}
    renamed = _non_empty(columns={ours: theirs for ours, theirs in columns.items() if theirs not in (None, ours)})
    parts = [part | renamed for part in parts]
    draft.set("data.train", parts[0] if len(parts) == 1 else parts)
    _evaluation(draft, held_out and held_out | renamed)
    recipe.drop("mixture_seed", "The spec's `seed` also orders the mixture.")
    reason = "A spec takes held-out data from a separate source. Split those rows off, and name them in `data.eval`."
    recipe.drop("test_split_size", reason, affects_training=recipe.peek("test_split_size") is not None)


def translate_rewards(draft: Translation) -> None:
    recipe = draft.recipe
    weights_key = recipe.pending.get("reward_weights")
    entries = _as_list(recipe.take("reward_funcs", "grpo.rewards", []))
    weights = _as_list(recipe.take("reward_weights", "grpo.rewards", []))
    if not entries:
        entries = [f"reward_{number}" for number in range(1, len(weights) + 1)] or ["reward"]
        message = "The recipe names no reward, so the rewards must be in its script."
        draft.assume("grpo.rewards", message, "List the script's functions under `grpo.rewards`.")
    if weights_key and weights and len(weights) != len(entries):
        raise weights_key.violation(
            f"The recipe has {pluralize(len(weights), 'weight')} for {pluralize(len(entries), 'reward')}."
        )
    rewards = []
    for index, entry in enumerate(entries):
        named = entry if isinstance(entry, dict) else {"name": entry}
        weight = weights[index] if weights else named.get("weight", 1)
        rewards.append(_reward(draft, str(named.get("name")), index) | ({} if weight == 1 else {"weight": weight}))
        if others := sorted(named.keys() - {"name", "weight"}):
            message = f"The recipe also gives this reward {join_words(others, 'and')}, which the spec does not."
            draft.assume(f"grpo.rewards.{index}", message, "Pass them in `args`.")
    draft.set("grpo.rewards", rewards)
    reason = "Load the reward model inside a function, and name that under `grpo.rewards`."
    recipe.drop("reward_model_name_or_path", reason, affects_training=True)


def _reward(draft: Translation, name: str, index: int) -> dict[str, Any]:
    if name in trl_keys.table()["rewards"]:
        return {"builtin": name} | _non_empty(args=_SCRIPT_ARGUMENTS.get(name))
    module, _, function = name.rpartition(".")
    function = re.sub(r"\W|^(?=\d)|^$", "_", function)
    if module:
        return {"function": f"{draft.relative_to_spec(module.replace('.', '/') + '.py')}:{function}"}
    if name in _SIMILAR_BUILTINS:
        message = f"`{name}` is a function of the recipe's script. TRL has a similar reward, whose scores may differ."
        draft.assume(
            f"grpo.rewards.{index}", message, f"Copy the function, or write `builtin: {_SIMILAR_BUILTINS[name]}`."
        )
    return {"function": f"rewards.py:{function}"}


def _mixture(draft: Translation, key: Key) -> list[dict[str, Any]]:
    """Convert TRL's `datasets`, or the `dataset_mixture` of open-r1 and the handbook, whose `weight` is a fraction."""
    entries = draft.recipe.take("datasets", "data.train")
    if not entries or not all(isinstance(e, dict) and (e.get("id") or e.get("path")) for e in _as_list(entries)):
        raise key.violation(f"Each entry of `{key.written}` needs an `id` or a `path`.")
    parts, lost = [], set()
    for entry in _as_list(entries):
        name, split = str(entry.get("id") or entry["path"]), entry.get("split")
        fraction = entry.get("weight")
        chosen = _non_empty(subset=entry.get("config") or entry.get("name"), split=None if split == "train" else split)
        chosen |= _non_empty(fraction=None if fraction == 1 else fraction)
        files = _as_list(entry.get("data_files") or [])
        if not all(isinstance(file, str) for file in files):
            raise key.violation("`data_files` must be a file or a list of files.")
        if name in _FILE_LOADERS:
            parts += [{"path": draft.relative_to_spec(file)} | chosen for file in files]
        else:
            source = _source(draft, name)
            inside = [{"path": f"{source['path']}/{file}"} if "path" in source else {"file": file} for file in files]
            parts += [source | file | chosen for file in inside or [{}]]
        lost |= entry.keys() - {"id", "path", "config", "name", "split", "weight", "data_files"}
    if lost:
        message = (
            f"The datasets' {join_words((f'`{name}`' for name in sorted(lost)), 'and')} could not be carried over."
        )
        draft.assume("data.train", message, "Every column is read. Check that each row has one of TRL's formats.")
    return parts


def _mixer(draft: Translation, key: Key) -> list[dict[str, Any]]:
    """Convert the handbook's older `dataset_mixer`: a fraction of each dataset's training splits."""
    shares = draft.recipe.take("dataset_mixer" if "dataset_mixer" in draft.recipe.pending else "datasets", "data.train")
    splits = [str(split) for split in _as_list(draft.recipe.take("dataset_splits", "data.train.split", ["train"]))]
    training = [split for split in splits if "train" in split]
    if not shares or not training:
        raise key.violation(f"`{key.written}` and `dataset_splits` name nothing to train on.")
    if others := [split for split in splits if split not in training]:
        draft.assume("data.train", f"The split {join_words(others, 'and')} is not used.", "Name it in `data.eval`.")
    return [
        _source(draft, name) | {"split": split} | _non_empty(fraction=None if share == 1 else share)
        for name, share in shares.items()
        for split in training
    ]


def _evaluation(draft: Translation, dataset: dict[str, Any] | None) -> None:
    recipe = draft.recipe
    wanted = recipe.peek("eval_strategy") not in (None, False, "no")
    if wanted and dataset:
        draft.set("data.eval", dataset | {"split": recipe.text("dataset_test_split", "data.eval.split") or "test"})
        recipe.take("do_eval", "data.eval")
        return
    recipe.drop("eval_strategy", "It needs `data.eval`." if wanted else "Evaluation is off.", affects_training=wanted)
    for name in recipe.keys_starting_with("eval_", "do_eval", "per_device_eval_", "dataset_test_split"):
        recipe.drop(name, "Evaluation is off.")


def _source(draft: Translation, name: str) -> dict[str, Any]:
    """Read a name as a Hub repository, unless it exists locally or looks like a path."""
    like_a_path = format_of(name) or name.split("/")[0] in _FOLDERS
    like_a_repository = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    if like_a_repository and not like_a_path and not os.path.exists(draft.recipe.locate(name)):
        return {"repo": name}
    return {"path": draft.relative_to_spec(name)}


def _missing_key(draft: Translation, what: str, key: str) -> RuleViolation:
    fix = f"Add `{key}`, which its launch command may have passed."
    return RuleViolation(IMPORTABLE.fail(f"The recipe names no {what}.", fix=fix, file=display_path(draft.recipe.path)))


def _non_empty(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
