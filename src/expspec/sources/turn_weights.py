"""Leaving the assistant turns that have `weight: 0` out of the loss.

A turn's tokens are found by rendering the conversation again with other text in that turn. This works with any chat
template, also one without `{% generation %}` tags or one that renders the last turn differently.
"""

import json
from collections.abc import Sequence
from typing import Any

from expspec.sources.row_formats import Message, is_untrained
from expspec.sources.rows import Row

IGNORED = -100
_OTHER_TEXT = "¤"
_TEXT_KEYS = ("content", "reasoning_content", "thinking")


def without_untrained_turns(
    row: Row, processor: Any, template: str | None, end_tokens: list[int], assistant_only: bool
) -> Row:
    """The `labels` of a tokenized row that has not been truncated."""
    messages = [*row["prompt"], *row["completion"]] if "prompt" in row else row["messages"]
    ids, labels = row["input_ids"], list(row["labels"])
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"chat_template": template, "tools": tools or None, **(row.get("chat_template_kwargs") or {})}
    for index in (index for index, message in enumerate(messages) if is_untrained(message)):
        changed = [*messages[:index], _with_other_text(messages[index]), *messages[index + 1 :]]
        other = processor.apply_chat_template(changed, tokenize=True, return_dict=True, **options)["input_ids"]
        start = common_length(ids, other)
        end = len(ids) - common_length(ids[start:][::-1], other[start:][::-1])
        if assistant_only:  # the turn is the whole stretch of supervised tokens
            while start and labels[start - 1] != IGNORED:
                start -= 1
            end = next((at for at in range(end, len(ids)) if labels[at] == IGNORED), len(ids))
        else:
            end = next((at + 1 for at in range(end, len(ids)) if ids[at] in end_tokens), end)
        labels[start:end] = [IGNORED] * (end - start)
    return {"labels": labels}


def _with_other_text(message: Message) -> Message:
    other = message | {key: _OTHER_TEXT for key in _TEXT_KEYS if message.get(key)}
    if not message.get("tool_calls"):
        return other | {"content": _OTHER_TEXT}
    function = {"name": _OTHER_TEXT, "arguments": {_OTHER_TEXT: _OTHER_TEXT}}
    return other | {"tool_calls": [call | {"function": function} for call in message["tool_calls"]]}


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))
