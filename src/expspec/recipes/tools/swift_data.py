"""ms-swift's datasets, written as `[hf::]name[:subset/subset][#count]`, whose format it tells from the columns."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.recipes import rows
from expspec.recipes.inputs import non_empty, source_of
from expspec.recipes.tools import common
from expspec.recipes.tools.common import Source
from expspec.recipes.translation import Translation
from expspec.sources.rows import read_rows

_SYNTAX = re.compile(r"(?:(hf|ms)::)?(.+?)(?::([^:#]+))?(?:#(\d+))?", re.IGNORECASE | re.DOTALL)
_QUESTIONS = ("query", "prompt", "input", "instruction", "question", "problem")
_ANSWERS = (
    "response",
    "answer",
    "output",
    "targets",
    "target",
    "answer_key",
    "answers",
    "solution",
    "text",
    "completion",
    "content",
)
_WITHOUT_ANSWER = "{0}[:-1] if {0}[-1]['role'] == 'assistant' else {0}"


def translate_data(draft: Translation, on_hub: bool) -> bool:
    """Set the data. Returns whether it is known to have images."""
    recipe = draft.recipe
    renamed = recipe.take("columns", "data.train.template", {})
    renamed = {str(ours): theirs for theirs, ours in renamed.items()} if isinstance(renamed, dict) else {}
    parts = {}
    for name, field in (("dataset", "data.train"), ("val_dataset", "data.eval")):
        written = recipe.words(name, field)
        if any("self-cognition" in text for text in written):
            message = "ms-swift fills the model's name and author into the rows of `self-cognition`."
            draft.assume(field, message, "Replace `{{NAME}}` and `{{AUTHOR}}` in your copy of it.")
        parts[name] = [source for text in written for source in _sources(draft, text, field, on_hub, renamed)]
    if not parts["dataset"]:
        raise recipe.missing("data", "dataset")
    recipe.imply("eval_strategy", recipe.peek("save_strategy"))
    if recipe.peek("eval_strategy") in (False, "no"):
        recipe.drop("split_dataset_ratio", "Evaluation is off.")
    recipe.imply("eval_steps", recipe.peek("save_steps", 500))
    common.set_data(draft, parts["dataset"], parts["val_dataset"], "split_dataset_ratio")
    recipe.drop("data_seed", "It is the seed of each dataset's `shuffle`.")
    files = [
        Path(os.path.normpath(draft.out.parent / source["path"])) for source in parts["dataset"] if "path" in source
    ]
    return "images" in renamed or any(_first_row(file).get("images") for file in files)


def _first_row(file: Path) -> dict[str, Any]:
    """Empty if the file is not at hand."""
    with contextlib.suppress(OSError, RuleViolation):
        return next(read_rows(file), (0, {}))[1]
    return {}


def _sources(draft: Translation, text: str, field: str, on_hub: bool, renamed: dict[str, str]) -> list[Source]:
    found = None if os.path.exists(draft.recipe.locate(text)) else _SYNTAX.fullmatch(text)
    hub, name, subsets, count = found.groups() if found else (None, text, None, None)
    from_hub = hub.lower() == "hf" if hub else on_hub
    source = source_of(draft, name) if from_hub else common.from_modelscope(draft, name, field)
    shape = _format(draft, name, field, renamed)
    if count:
        shape |= {"shuffle": draft.recipe.peek("data_seed", 42), "limit": int(count)}
        message = "The spec takes at most `limit` random rows of a dataset. ms-swift repeats rows if it has fewer."
        draft.assume(field, message, "To repeat them, give the datasets a `weight`.")
    names = subsets.split("/") if subsets else [None]
    if count and len(names) > 1:  # ms-swift samples from all of them together
        shape["limit"] = max(1, int(count) // len(names))
        draft.assume(field, f"The {count} rows of `{name}` are taken evenly from its subsets, and not by their sizes.")
    split = "train" if field == "data.eval" and "repo" in source else None
    return [common.with_split(source, split, True) | non_empty(subset=subset) | shape for subset in names]


def _format(draft: Translation, name: str, field: str, renamed: dict[str, str]) -> Source:
    """The `template` for a dataset's columns, which are known if it is a file at hand. `renamed` is `--columns`."""
    row = _first_row(draft.recipe.locate(name))
    columns = {column.lower(): column for column in row if column not in renamed.values()} | renamed
    is_grpo = draft.method == "grpo"
    passed_on = {ours: rows.column(theirs) for ours, theirs in renamed.items() if is_grpo or ours == "images"}
    if turns := next((columns[c] for c in ("messages", "conversation", "conversations") if c in columns), None):
        if is_grpo:
            return {"template": passed_on | {"prompt": f"{{{{ {_WITHOUT_ANSWER.format(rows.variable(turns))} }}}}"}}
        return {} if turns in ("messages", "conversations") else {"columns": {"conversations": turns}}
    is_alpaca = "instruction" in columns and "input" in columns
    question = [columns[c] for c in (("instruction", "input") if is_alpaca else _QUESTIONS) if c in columns][
        : 1 + is_alpaca
    ]
    answer = next((columns[c] for c in _ANSWERS if c in columns), None)
    if "history" in columns and question and answer and not is_grpo:
        ours = dict(zip(("instruction", "input"), question, strict=False)) | {"output": answer}
        return non_empty(columns={new: old for new, old in ours.items() if new != old})
    if question and (answer or is_grpo):
        system = columns.get("system") or columns.get("system_prompt")
        return {
            "template": passed_on
            | rows.exchange(question, None if is_grpo else answer, system, as_messages=not is_grpo)
        }
    message = "ms-swift tells a dataset's format from its columns, which are not at hand."
    if not is_grpo:
        fix = "`messages`, ShareGPT and Alpaca rows are read as they are. For other columns, add a `template`."
        draft.assume(field, message, fix)
        return {}
    draft.assume(field, message, "The `template` takes `messages`, or else one of ms-swift's names for a question.")
    asked = f"[dict(role='user', content={' or '.join(map(rows.optional, _QUESTIONS[:-1]))} or {_QUESTIONS[-1]})]"
    prompt = f"{{{{ ({_WITHOUT_ANSWER.format('messages')}) if {rows.optional('messages')} else {asked} }}}}"
    return {"template": passed_on | {"prompt": prompt}}
