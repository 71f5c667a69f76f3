"""Rows as the trainer gets them: with their images, the system prompt, and only the columns that TRL should see."""

import itertools
from collections.abc import Iterable, Iterator

from expspec.core.text import display_path
from expspec.runtime.images import PLACE, readable
from expspec.sources.images import placed
from expspec.sources.row_store import Located
from expspec.sources.rows import Row
from expspec.spec.model import Spec


def has_images(rows: Iterable[Located]) -> bool:
    return any(row.get("image") or row.get("images") for _, _, row in rows)


def prepared(rows: Iterable[Located], images: bool, prompt: str | None, method: str) -> Iterator[Located]:
    """If any row has `images`, every row gets a list of paths or bytes in that column."""
    if images:
        rows = readable((file, line, placed(row, file, line)) for file, line, row in rows)
    else:  # TRL treats any dataset with one of these columns as a vision dataset
        rows = ((file, line, _without(row, "image", "images")) for file, line, row in rows)
    for file, line, row in rows:
        yield file, line, row if prompt is None else with_system_prompt(row, prompt, method)


def with_system_prompt(row: Row, prompt: str, method: str) -> Row:
    """Put the system prompt first. A plain-text row is converted to a conversation for that."""
    row = dict(row)
    if method == "grpo" and row.get("prompt") is None:  # with an environment, the prompt is optional
        row["prompt"] = ""
    for column, role in {"prompt": "user", **({"completion": "assistant"} if method == "sft" else {})}.items():
        if isinstance(row.get(column), str):
            row[column] = [{"role": role, "content": row[column]}]
    column = "messages" if method == "sft" and row.get("completion") is None and row.get("messages") else "prompt"
    in_parts = isinstance(row[column][0].get("content"), list)
    system = {"role": "system", "content": [{"type": "text", "text": prompt}] if in_parts else prompt}
    return row | {column: [system, *row[column]]}


def for_trainer(located: Iterator[Located], spec: Spec) -> Iterator[Row]:
    """For SFT, remove the columns from which TRL would detect another format than the first row's."""
    if (first := next(located, None)) is None:
        return
    images, has_completion = "images" in first[2], first[2].get("completion") is not None
    for file, line, row in itertools.chain([first], located):
        if spec.sft is None:
            yield row
            continue
        if images:
            row = row | {PLACE: f"{display_path(file)}:{line}"}
        if not has_completion:  # TRL treats any row with a `prompt` as prompt-completion
            yield _without(row, "prompt")
        elif images and spec.sft.loss_on == "assistant":  # with images, TRL finds the turns only in `messages`
            yield _without(row, "prompt", "completion") | {"messages": row["prompt"] + row["completion"]}
        else:
            yield _without(row, "messages", "text") if images else row


def _without(row: Row, *columns: str) -> Row:
    return {name: value for name, value in row.items() if name not in columns}
