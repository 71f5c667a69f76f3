"""Rows as the trainer gets them: with their images, the system prompt, and only the columns that TRL should see."""

import itertools
from collections.abc import Iterable, Iterator

from expspec.core.text import display_path
from expspec.runtime.images import PLACE, readable
from expspec.sources.images import placed
from expspec.sources.row_store import Located
from expspec.sources.rows import Row
from expspec.sources.system_prompt import with_system_prompt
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
