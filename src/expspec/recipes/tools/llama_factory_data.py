"""LLaMA-Factory's datasets, which a recipe names by their entries in `dataset_info.json`."""

import posixpath
from dataclasses import dataclass
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.text import closest, display_path
from expspec.recipes import rows
from expspec.recipes.inputs import non_empty
from expspec.recipes.recipe import Key
from expspec.recipes.tools import common
from expspec.recipes.tools.common import Source
from expspec.recipes.translation import Translation

_ALPACA_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
# The tags of the turns that expspec reads, by `role_tag` and `content_tag`.
_TAGS: dict[tuple[str, str], dict[str, tuple[str, ...]]] = {
    ("from", "value"): {
        "user_tag": ("human", "user"),
        "assistant_tag": ("gpt", "assistant"),
        "observation_tag": ("observation", "tool"),
        "function_tag": ("function_call",),
        "system_tag": ("system",),
    },
    ("role", "content"): {
        "user_tag": ("user",),
        "assistant_tag": ("assistant",),
        "observation_tag": ("tool",),
        "system_tag": ("system",),
    },
}
_BY_MAP = "Import the recipe without this dataset, then add it to the spec with a `map` that gives `messages`."


@dataclass(frozen=True)
class _Entry:
    """One dataset. `key` is the recipe's key that names it."""

    name: str
    key: Key
    settings: dict[str, Any]

    @property
    def columns(self) -> dict[str, str]:
        given = self.settings.get("columns", _ALPACA_COLUMNS if self.is_alpaca else {})
        return {role: str(name) for role, name in given.items() if name}

    @property
    def is_alpaca(self) -> bool:
        return bool(self.settings.get("formatting", "alpaca") == "alpaca")


def translate_data(draft: Translation) -> bool:
    """Set the data and the tokens that are trained on. Returns whether any rows have images."""
    recipe = draft.recipe
    if "dataset" not in recipe.pending:
        raise recipe.missing("data", "dataset")
    folder = recipe.text("dataset_dir", "data.train") or "data"
    training, held_out = (
        _entries(draft, folder, *names) for names in (("dataset", "data.train"), ("eval_dataset", "data.eval"))
    )
    if not training:
        raise recipe.missing("data", "dataset")
    limit = recipe.number("max_samples", "data.train.limit", None)
    as_messages = any(not entry.is_alpaca or "history" in entry.columns for entry in training + held_out)

    def source(entry: _Entry, is_held_out: bool) -> Source:
        located = _located(draft, entry, folder, "data.eval" if is_held_out else "data.train")
        located = common.with_split(located, str(entry.settings.get("split", "train")), is_held_out)
        return located | _format(entry, as_messages) | _sample(draft, entry, limit)

    common.set_data(draft, [source(e, False) for e in training], [source(e, True) for e in held_out], "val_size")
    common.set_loss(draft, "assistant" if as_messages else "completion", "train_on_prompt")
    return any("images" in entry.columns for entry in training)


def _entries(draft: Translation, folder: str, name: str, field: str) -> list[_Entry]:
    key, names = draft.recipe.pending.get(name), draft.recipe.words(name, field, ",")
    if key is None:
        return []
    if folder == "ONLINE":
        return [_Entry(name, key, {"hf_hub_url": name}) for name in names]
    file = posixpath.join(folder, "dataset_info.json")
    if folder.startswith("REMOTE:") or not draft.recipe.locate(file).is_file():
        message = f"The recipe's datasets are defined in {file}, which is missing."
        if folder.startswith("REMOTE:"):
            message = f"The recipe's datasets are defined on the Hub, in {folder[7:]}, and `import` works offline."
        fix = "Import it from the folder that LLaMA-Factory ran in, or set `dataset_dir` to a folder that has the file."
        raise ExpspecError(message, fix=fix, file=display_path(draft.recipe.path), line=key.position["line"])
    known = common.read_json(draft, file)
    if not known:
        raise key.violation(f"{file} is not a JSON object of datasets.", "Correct that file.")
    entries = []
    for name in names:
        settings = known.get(name)
        if not isinstance(settings, dict) or not all(
            isinstance(settings.get(k, {}), dict) for k in ("columns", "tags")
        ):
            match = closest(name, known.keys() - {name})
            raise key.violation(
                f"{file} does not define `{name}`.", f"Did you mean `{match}`?" if match else "Add it there."
            )
        entries.append(_Entry(name, key, settings))
    return entries


def _located(draft: Translation, entry: _Entry, folder: str, field: str) -> Source:
    settings = entry.settings
    inside = non_empty(subset=settings.get("subset"))
    if repo := settings.get("hf_hub_url"):
        return {"repo": repo} | non_empty(file=settings.get("folder")) | inside
    if repo := settings.get("ms_hub_url"):
        return common.from_modelscope(draft, str(repo), field, only_there=True) | inside
    if "file_name" not in settings or settings.keys() & {"script_url", "cloud_file_name"}:
        fix = "Save its rows to a file, and give that as the entry's `file_name`."
        raise entry.key.unsupported(f"`{entry.name}`, a dataset that comes from a script or a cloud store", fix)
    if str(settings["file_name"]).startswith("/"):
        return {"path": settings["file_name"]}
    beside = draft.recipe.locate(posixpath.join(folder, "dataset_info.json")).parent / str(settings["file_name"])
    return {"path": str(beside) if folder.startswith("/") else draft.relative_path(beside)}


def _format(entry: _Entry, as_messages: bool) -> Source:
    """The `template` or the `columns` that give the rows which LLaMA-Factory makes of this dataset."""
    columns, name = entry.columns, f"`{entry.name}`"
    if entry.settings.get("ranking") or "kto_tag" in columns:
        raise entry.key.unsupported(f"{name}, a dataset of preferences", "Name a dataset for SFT.")
    if columns.keys() & {"videos", "audios"}:
        raise entry.key.unsupported(f"{name}, a dataset with video or audio", "Name a dataset of text or images.")
    renamed = {ours: columns[ours] for ours in ("images", "tools", "system") if columns.get(ours, ours) != ours}
    if not entry.is_alpaca:
        _require_known_tags(entry)
        theirs = columns.get("messages", "conversations")
        return non_empty(
            columns=renamed | ({} if theirs in ("messages", "conversations") else {"conversations": theirs})
        )
    question = [columns[role] for role in ("prompt", "query") if role in columns]
    if not question or "response" not in columns:
        raise entry.key.violation(f"{name} has no `prompt` or no `response` column.", "Name both in its `columns`.")
    if "history" in columns:  # expspec reads these as LLaMA-Factory does, under Alpaca's own names
        ours = {
            _ALPACA_COLUMNS.get(role, role): columns[role] for role in (*_ALPACA_COLUMNS, "history") if role in columns
        }
        return non_empty(columns=renamed | {new: old for new, old in ours.items() if new != old})
    renamed.pop("system", None)
    template = rows.exchange(question, columns["response"], columns.get("system"), as_messages=as_messages)
    return {"template": template} | non_empty(columns=renamed)


def _require_known_tags(entry: _Entry) -> None:
    tags = {name: value for name, value in entry.settings.get("tags", {}).items() if value}
    known = _TAGS.get((str(tags.pop("role_tag", "from")), str(tags.pop("content_tag", "value"))))
    is_known = known is not None and all(value in known.get(name, ()) for name, value in tags.items())
    if not is_known or entry.settings["formatting"] not in ("sharegpt", "openai"):
        raise entry.key.unsupported(f"`{entry.name}`, whose turns are neither ShareGPT's nor OpenAI's", _BY_MAP)


def _sample(draft: Translation, entry: _Entry, limit: int | None) -> Source:
    """`num_samples` takes rows at random, and `max_samples` then keeps the first ones."""
    count = entry.settings.get("num_samples")
    if not isinstance(count, int):
        return non_empty(limit=limit)
    message = (
        f"The spec takes at most {count:,} random rows of `{entry.name}`. LLaMA-Factory repeats rows if it has fewer."
    )
    draft.assume("data.train", message, "To repeat them, give the datasets a `weight`.")
    return {"shuffle": draft.recipe.peek("seed"), "limit": min(count, limit or count)}
