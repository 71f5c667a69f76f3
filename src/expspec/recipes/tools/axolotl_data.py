"""Axolotl's datasets, whose `type` says how a row becomes text."""

import glob
import re
from typing import Any

from expspec.recipes import rows
from expspec.recipes.inputs import as_list, non_empty, source_of
from expspec.recipes.recipe import Key
from expspec.recipes.tools import common
from expspec.recipes.tools.common import Source
from expspec.recipes.translation import Translation

Entry = dict[str, Any]

# Stanford Alpaca's prompt, which models trained with `type: alpaca` expect to the letter.
_ALPACA = {
    "format": "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n"
    "### Input:\n{input}\n\n### Response:\n",
    "no_input_format": "Below is an instruction that describes a task. Write a response that appropriately completes "
    "the request.\n\n### Instruction:\n{instruction}\n\n### Response:\n",
    "system_format": "",
}
_LOADERS = ("json", "csv", "parquet", "arrow", "text")
_ROLES = {"user": ("user", "human"), "assistant": ("assistant", "gpt"), "system": ("system",), "tool": ("tool",)}
_UNSUPPORTED = {
    "shards": "a shard of a dataset",
    "input_transform": "a transform of the rows",
    "split_thinking": "splitting the thinking from each answer",
    "drop_system_message": "dropping system messages",
    "message_field_training": "training on marked turns",
    "message_field_training_detail": "training on marked spans",
}
_BY_MAP = "Import the recipe with `type: chat_template`, then shape the rows with the dataset's `template` or `map`."


def translate_data(draft: Translation) -> None:
    recipe = draft.recipe
    if "datasets" not in recipe.pending:
        raise recipe.missing("data", "datasets")
    key = recipe.pending["datasets"]
    parts: dict[bool, list[Source]] = {False: [], True: []}
    losses, templates = set(), set()
    for name, held_out in (("datasets", False), ("test_datasets", True)):
        for own_key, entry in _entries(draft, name, "data.eval" if held_out else "data.train"):
            shape, loss_on = _prompts(draft, entry) if draft.method == "grpo" else _format(draft, own_key, entry)
            parts[held_out] += [source | shape for source in _located(draft, own_key, entry, held_out)]
            losses.add(loss_on)
            if loss_on == "assistant" and (own := entry.get("chat_template") or entry.get("conversation")):
                templates.add((str(own), str(entry.get("chat_template_jinja") or "")))
    if len(losses) > 1 or len(templates) > 1:
        fix = "Import the recipe with one kind of dataset, then add the others with a `template`."
        raise key.unsupported("datasets of several formats or chat templates in one run", fix)
    common.set_data(draft, parts[False], parts[True], "val_set_size")
    for name, jinja in templates:
        for theirs, value in (("chat_template", name), ("chat_template_jinja", jinja or None)):
            recipe.drop(theirs, "The dataset's own overrides it.")
            recipe.imply(theirs, value)
    _chat_template(draft, applies=losses == {"assistant"})
    if draft.method == "grpo":
        recipe.rename("sequence_len", "max_prompt_length")
        common.drop(recipe, {common.NOT_TRAINING: "packing train_on_inputs"})
        return
    common.set_loss(draft, losses.pop(), "train_on_inputs")
    common.restate(recipe, {"sequence_len": "max_length"}, {"max_length": 512})
    if recipe.take("excess_length_strategy", "sft.max_tokens", "drop") != "truncate":
        common.say_long_rows_are_kept(draft)


def _entries(draft: Translation, name: str, field: str) -> list[tuple[Key, Entry]]:
    key = draft.recipe.pending.get(name)
    if key is None:
        return []
    entries = as_list(draft.recipe.take(name, field))
    if not all(isinstance(entry, dict) and isinstance(entry.get("path"), str) for entry in entries):
        raise key.violation(f"Each entry of `{name}` needs a `path`.")
    for entry in entries:
        if option := next((option for option in _UNSUPPORTED if entry.get(option)), None):
            raise key.unsupported(_UNSUPPORTED[option], f"To train without it, remove `{option}` from the dataset.")
    return [(key, entry) for entry in entries]


def _located(draft: Translation, key: Key, entry: Entry, held_out: bool) -> list[Source]:
    files = as_list(entry.get("data_files") or [])
    if not all(isinstance(file, str) and not glob.has_magic(file) for file in files) or "://" in entry["path"]:
        raise key.unsupported("files by a pattern or an address", "Name each file, or a local folder or repository.")
    source = source_of(draft, entry["path"])
    if files and (entry["path"] in _LOADERS or "path" in source):
        sources = [{"path": draft.relative_to_spec(file)} for file in files]
    else:
        source |= non_empty(revision="repo" in source and entry.get("revision"))
        sources = [source | {"file": file} for file in files] or [source | non_empty(subset=entry.get("name"))]
    split = str(entry.get("split") or ("test" if held_out and not files and "repo" in source else "train"))
    if len(sources) > 1 and "[" in split:
        raise key.unsupported("a slice across several files", "Put the files in one folder, and name that.")
    return [common.with_split(source, split, held_out) for source in sources]


def _format(draft: Translation, key: Key, entry: Entry) -> tuple[Source, str]:
    """The dataset's `template` or `columns`, and the tokens that Axolotl trains on."""
    kind = entry.get("type")
    if kind == "alpaca" or isinstance(kind, dict):
        return {"template": _instructions(_ALPACA if kind == "alpaca" else kind or {})}, "completion"
    if kind in ("chat_template", "sharegpt"):
        return _conversations(draft, key, entry), "assistant"
    if kind == "completion":
        message = "Axolotl cuts a long text into several rows, and the spec truncates it."
        draft.assume("data.train", message, "To keep all of it, set `sft.packing` and `trl.packing_strategy: wrapped`.")
        return {"template": {"text": rows.column(str(entry.get("field") or "text"))}}, "all"
    if not kind:  # the rows are tokenized, and carry their own labels
        return {}, "auto"
    raise key.unsupported(f"the dataset type `{kind}`", _BY_MAP)


def _instructions(settings: Entry) -> dict[str, str]:
    """Plain-text rows from Python format strings, one for rows with an input and one for the rest."""
    names = {part: str(settings.get(f"field_{part}") or part) for part in ("instruction", "input", "output", "system")}

    def jinja(text: Any, **values: str) -> str:
        pieces = re.split(r"(?<!\{)\{(instruction|input|system)\}", str(text))
        fixed = (rows.literal(piece.replace("{{", "{").replace("}}", "}")) for piece in pieces[::2])
        filled = [*(values.get(part) or rows.column(names[part]) for part in pieces[1::2]), ""]
        return "".join(a + b for a, b in zip(fixed, filled, strict=True))

    opening = ""
    if form := settings.get("system_format", "{system}"):
        usual = settings.get("system_prompt")
        otherwise = "{% else %}" + jinja(form, system=rows.literal(str(usual))) if usual else ""
        opening = f"{{% if {rows.optional(names['system'])} %}}{jinja(form)}{otherwise}{{% endif %}}"
    with_input = jinja(settings.get("format") or "{instruction} {input} ")
    without = jinja(settings.get("no_input_format") or "{instruction} ")
    prompt = f"{opening}{{% if {rows.optional(names['input'])} %}}{with_input}{{% else %}}{without}{{% endif %}}"
    return {"prompt": prompt, "completion": rows.column(names["output"])}


def _conversations(draft: Translation, key: Key, entry: Entry) -> Source:
    mapped, roles = (entry.get(name) or {} for name in ("message_property_mappings", "roles"))
    if not isinstance(mapped, dict) or not isinstance(roles, dict):
        raise key.violation("`message_property_mappings` and `roles` must be mappings.")
    parts = tuple(mapped.get(part) or entry.get(f"message_field_{part}") or part for part in ("role", "content"))
    is_usual = all(name in _ROLES.get(role, ()) for role, names in roles.items() for name in as_list(names))
    if parts not in (("role", "content"), ("from", "value")) or not is_usual:
        raise key.unsupported("turns that are neither ShareGPT's nor OpenAI's", _BY_MAP)
    trained = as_list(entry.get("roles_to_train") or "assistant")
    if any(role not in _ROLES["assistant"] for role in trained) and not draft.recipe.peek("train_on_inputs"):
        raise key.unsupported("training on some roles besides the assistant", "For all, set `train_on_inputs: true`.")
    for name in ("train_on_eos", "train_on_eot"):
        if entry.get(name) not in (None, "turn"):
            message = f"The recipe sets `{name}: {entry[name]}`, and the spec trains on the end of each assistant turn."
            draft.assume("data.train", message)
    usual = "conversations" if entry["type"] == "sharegpt" else "messages"
    theirs = str(entry.get("field_messages") or entry.get("field") or usual)
    columns = {} if theirs in ("messages", "conversations") else {"conversations": theirs}
    if entry.get("field_tools") not in (None, "tools"):
        columns["tools"] = entry["field_tools"]
    return non_empty(columns=columns)


def _prompts(draft: Translation, entry: Entry) -> tuple[Source, str]:
    """For GRPO, `type` names a function that returns the function for `map`."""
    if not entry.get("type"):
        return {}, "assistant"
    name = re.sub(r"\W|^(?=\d)", "_", str(entry["type"]).rpartition(".")[2])
    message = f"`{entry['type']}` builds the function that shapes the rows, so `rows.py` is a placeholder."
    draft.assume("data.train", message, "Copy the inner function there: it takes a row, and returns the `prompt`.")
    return {"map": {"function": f"rows.py:{name}"}}, "assistant"


def _chat_template(draft: Translation, applies: bool) -> None:
    recipe = draft.recipe
    jinja = recipe.pending.get("chat_template_jinja")
    if not applies:
        common.drop(recipe, {"The rows are plain text.": "chat_template* default_system_message eot_tokens"})
    elif jinja is None or not jinja.node.value:
        recipe.drop("chat_template_jinja", "It is empty.")
        common.translate_chat_template(draft, "chat_template")
    elif str(jinja.node.value).endswith((".jinja", ".j2")):
        recipe.take("chat_template", "chat_template")
        recipe.rename("chat_template_jinja", "chat_template_path")
    else:
        recipe.take("chat_template", "chat_template")
        recipe.rename("chat_template_jinja", "chat_template")
    recipe.drop("eot_tokens", "The chat template marks the end of each turn.")
