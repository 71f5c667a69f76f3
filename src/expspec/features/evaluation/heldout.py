"""A row as a question and its answer, for scoring it and for finding it again in other data."""

import unicodedata
from typing import Any

from expspec.core.jsonio import canonical
from expspec.sources.rows import Row


def question_and_answer(row: Row) -> tuple[Any, Any]:
    """A pair's two halves, or a conversation cut before its last assistant turn. Either may be None.

    A row with neither may have its answer in a column `answer` or `reference`.
    """
    aside = row.get("reference") if row.get("answer") is None else row["answer"]
    if row.get("prompt") is not None and (row.get("completion") is not None or not row.get("messages")):
        return row["prompt"], aside if row.get("completion") is None else row["completion"]
    messages = row.get("messages") or []
    if messages and messages[-1]["role"] == "assistant":
        return messages[:-1] or None, messages[-1:]
    return messages or None, aside


def text_of(value: Any) -> str:
    """The words of a string, a message's parts, or a conversation."""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "\n".join(text for part in value if (text := text_of(part.get("content") or part.get("text"))))
    return "" if value is None else label_of(value) or ""


def label_of(value: Any) -> str | None:
    """A cell as an id, category or group: 7, 7.0 and "7" are one."""
    return (value.strip() or None) if isinstance(value, str) else None if value is None else canonical(value)


def normalised(text: str) -> str:
    """Without differences of Unicode form, letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
