"""Splitting a row into a question and an answer, for scoring and for overlap detection."""

import unicodedata
from typing import Any

from expspec.core.jsonio import canonical
from expspec.sources.rows import Row


def question_and_answer(row: Row) -> tuple[Any, Any]:
    """Split a row into prompt and completion, or before its last assistant turn. Either may be None.

    A row with neither may have its answer in a column `answer` or `reference`.
    """
    reference = row.get("reference") if row.get("answer") is None else row["answer"]
    if row.get("prompt") is not None and (row.get("completion") is not None or not row.get("messages")):
        return row["prompt"], reference if row.get("completion") is None else row["completion"]
    messages = row.get("messages") or []
    if messages and messages[-1]["role"] == "assistant":
        return messages[:-1] or None, messages[-1:]
    return messages or None, reference


def text_of(value: Any) -> str:
    """The plain text of a string, a message's parts, or a conversation."""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "\n".join(text for part in value if (text := text_of(part.get("content") or part.get("text"))))
    return "" if value is None else label_of(value) or ""


def label_of(value: Any) -> str | None:
    """Convert a value to an id, category or group. 7, 7.0 and "7" give the same label."""
    return (value.strip() or None) if isinstance(value, str) else None if value is None else canonical(value)


def normalised(text: str) -> str:
    """Normalize the Unicode form, letter case and whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
