"""Converting a recipe's model, data and prompt."""

import hashlib
import os
import re
from typing import Any

from expspec.core.text import join_words
from expspec.recipes import rows
from expspec.recipes.recipe import Key
from expspec.recipes.translation import Translation
from expspec.sources.readers.files import format_of

_FOLDERS = ("model", "models", "data", "datasets", "output", "outputs", "checkpoints", "runs")
_FILE_LOADERS = ("json", "csv", "parquet")
_COLUMNS = {"dataset_prompt_column": "prompt", "dataset_text_field": "text"}


def translate_model(draft: Translation) -> None:
    recipe = draft.recipe
    name = recipe.text("model_name_or_path", "model")
    if name is None:
        raise recipe.missing("model", "model_name_or_path")
    source = draft.get("model") or source_of(draft, name)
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
        dataset = source_of(draft, named) | non_empty(subset=recipe.text("dataset_config", "data.train.subset"))
        split = recipe.text("dataset_train_split", "data.train.split")
        parts = [dataset | non_empty(split=None if split == "train" else split)]
        held_out = None if format_of(named) else dataset
    else:
        raise recipe.missing("data", "dataset_name")
    renamed = _row_format(draft)
    parts = [part | renamed for part in parts]
    draft.set("data.train", parts[0] if len(parts) == 1 else parts)
    _evaluation(draft, held_out and held_out | renamed)
    recipe.drop("mixture_seed", "The spec's `seed` also orders the mixture.")


def _row_format(draft: Translation) -> dict[str, Any]:
    """A source's `columns` or `template`. open-r1's rewards expect the prompt as a conversation."""
    recipe, to = draft.recipe, "data.train.template"
    if draft.method == "grpo" and (name := recipe.text("dataset_prompt_column", to)):
        system = recipe.text("system_prompt", to)
        messages = [rows.message("system", rows.literal(system))] if system else []
        return {"template": {"prompt": [*messages, rows.message("user", rows.column(name))]}}
    if draft.method == "grpo" and recipe.peek("system_prompt"):
        return {"template": {"prompt": "{{ [dict(role='user', content=prompt)] if prompt is string else prompt }}"}}
    columns = {ours: recipe.text(name, "data.train.columns") for name, ours in _COLUMNS.items()}
    return non_empty(columns={ours: theirs for ours, theirs in columns.items() if theirs not in (None, ours)})


def _mixture(draft: Translation, key: Key) -> list[dict[str, Any]]:
    """Convert TRL's `datasets`, or the `dataset_mixture` of open-r1 and the handbook, whose `weight` is a fraction."""
    entries = draft.recipe.take("datasets", "data.train")
    if not entries or not all(isinstance(e, dict) and (e.get("id") or e.get("path")) for e in as_list(entries)):
        raise key.violation(f"Each entry of `{key.written}` needs an `id` or a `path`.")
    parts, lost = [], set()
    for entry in as_list(entries):
        name, split = str(entry.get("id") or entry["path"]), entry.get("split")
        fraction = entry.get("weight")
        chosen = non_empty(subset=entry.get("config") or entry.get("name"), split=None if split == "train" else split)
        chosen |= non_empty(fraction=None if fraction == 1 else fraction)
        files = as_list(entry.get("data_files") or [])
        if not all(isinstance(file, str) for file in files):
            raise key.violation("`data_files` must be a file or a list of files.")
        if name in _FILE_LOADERS:
            parts += [{"path": draft.relative_to_spec(file)} | chosen for file in files]
        else:
            source = source_of(draft, name)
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
    splits = [str(split) for split in as_list(draft.recipe.take("dataset_splits", "data.train.split", ["train"]))]
    training = [split for split in splits if "train" in split]
    if not shares or not training:
        raise key.violation(f"`{key.written}` and `dataset_splits` name nothing to train on.")
    if others := [split for split in splits if split not in training]:
        draft.assume("data.train", f"The split {join_words(others, 'and')} is not used.", "Name it in `data.eval`.")
    return [
        source_of(draft, name) | {"split": split} | non_empty(fraction=None if share == 1 else share)
        for name, share in shares.items()
        for split in training
    ]


def _evaluation(draft: Translation, dataset: dict[str, Any] | None) -> None:
    recipe = draft.recipe
    wanted = recipe.peek("eval_strategy") not in (None, False, "no")
    if size := recipe.number("test_split_size", "data.holdout", None, "float", 0):
        draft.set("data.holdout", size if size < 1 else int(size))
        recipe.take("do_eval", "data.holdout")
        if wanted:
            translate_interval(draft)
    elif wanted and dataset:
        draft.set("data.eval", dataset | {"split": recipe.text("dataset_test_split", "data.eval.split") or "test"})
        recipe.take("do_eval", "data.eval")
        return
    recipe.drop("eval_strategy", "It needs `data.eval`." if wanted else "Evaluation is off.", affects_training=wanted)
    for name in recipe.keys_starting_with("eval_", "do_eval", "per_device_eval_", "dataset_test_split"):
        recipe.drop(name, "Evaluation is off.")


def translate_interval(draft: Translation) -> None:
    """Convert how often the held-out rows are scored, and whether the scores choose the exported step."""
    recipe, to = draft.recipe, "eval.every"
    strategy = recipe.peek("eval_strategy")
    steps = recipe.peek("eval_steps")
    if strategy == "epoch":
        draft.copy_key("eval_strategy", to)
    elif strategy not in (False, "no") and isinstance(steps, int | float) and steps >= 1:
        draft.set(to, int(recipe.take("eval_steps", to)))
        recipe.take("eval_strategy", to)
    for name in ("eval_strategy", "eval_steps"):
        recipe.drop(name, "The held-out rows are scored before and after training. For more, set `eval.every`.")
    if (
        draft.get(to)
        and recipe.peek("metric_for_best_model", "loss") in ("loss", "eval_loss")
        and draft.method == "sft"
    ):
        if patience := recipe.number("early_stopping_patience", "eval.early_stopping", None):
            draft.set("eval.early_stopping.patience", patience)
        if recipe.flag("load_best_model_at_end", "eval.export"):
            draft.set("eval.export", "best")
        for name in ("metric_for_best_model", "greater_is_better"):
            recipe.drop(name, "The score is the held-out loss.")


def source_of(draft: Translation, name: str) -> dict[str, Any]:
    """Read a name as a Hub repository, unless it exists locally or looks like a path."""
    like_a_path = format_of(name) or name.split("/")[0] in _FOLDERS
    like_a_repository = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    if like_a_repository and not like_a_path and not os.path.exists(draft.recipe.locate(name)):
        return {"repo": name}
    return {"path": draft.relative_to_spec(name)}


def non_empty(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
