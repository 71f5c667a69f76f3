"""Finding what a chat template leaves out of a conversation.

A text is left out if changing it does not change what is rendered. So a template may trim, escape or rearrange it.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from expspec.core.secrets import redact
from expspec.plan.rendering.errors import RenderFailed
from expspec.sources.row_formats import Message
from expspec.sources.sample import END_OF_REASONING, REASONING_KEYS
from expspec.sources.turn_weights import common_length

_EXCERPT = 40

Kind = Literal["content", "reasoning", "call"]
Render = Callable[[Sequence[Message], Mapping[str, Any]], str]


@dataclass(frozen=True)
class Text:
    """One text of message number `index`: what lies at `path` in it, or the reasoning that opens that."""

    index: int
    kind: Kind
    path: tuple[Any, ...]
    is_inline: bool = False


def left_out(render: Render, messages: Sequence[Message], options: Mapping[str, Any]) -> Iterator[Text]:
    """The texts that do not reach the model. One rendering with a mark in every text finds the suspects."""
    texts = {f"zq{number}qz": text for number, text in enumerate(_texts(messages))}
    original, marked = render(messages, options), _tried(render, _marked(messages, texts), options) or ""
    for mark, text in texts.items():
        if mark not in marked and _tried(render, _marked(messages, {mark: text}), options) == original:
            yield text


def ignores_tools(render: Render, messages: Sequence[Message], options: Mapping[str, Any]) -> bool:
    return _tried(render, messages, {**options, "tools": None}) == render(messages, options)


def divergence(first: str, second: str) -> tuple[str, str, str]:
    """Quoted excerpts for a message: the end of what two texts share, and how each goes on."""
    first, second = redact(first), redact(second)
    same = common_length(first, second)
    return repr(first[:same][-_EXCERPT:]), repr(first[same:][:_EXCERPT]), repr(second[same:][:_EXCERPT])


def tool_name(tool: Mapping[str, Any]) -> str:
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name"))


def _texts(messages: Sequence[Message]) -> Iterator[Text]:
    for index, message in enumerate(messages):
        content, calls = message.get("content"), message.get("tool_calls")
        places: dict[tuple[Any, ...], Any] = {("content",): content}
        if isinstance(content, list):
            places = {("content", n, "text"): p.get("text") for n, p in enumerate(content) if isinstance(p, dict)}
        for path, value in places.items():
            if not isinstance(value, str):
                continue
            reasoning, _, answer = value.rpartition(END_OF_REASONING)
            if message["role"] == "assistant" and reasoning.replace("<think>", "").strip():
                yield Text(index, "reasoning", path, is_inline=True)
            if (answer if message["role"] == "assistant" else value).strip():
                yield Text(index, "content", path)
        key = next((key for key in REASONING_KEYS if message.get(key) is not None), None)
        if key and isinstance(message[key], str) and message[key].strip():
            yield Text(index, "reasoning", (key,))
        for number, call in enumerate(calls if isinstance(calls, list) else ()):
            inner = ("function",) if isinstance(call, dict) and isinstance(call.get("function"), dict) else ()
            if isinstance(call, dict) and isinstance((call["function"] if inner else call).get("name"), str):
                yield Text(index, "call", ("tool_calls", number, *inner, "name"))


def _marked(messages: Sequence[Message], texts: Mapping[str, Text]) -> list[Message]:
    marked = [copy.deepcopy(message) for message in messages]
    for mark, text in texts.items():
        holder: Any = marked[text.index]
        *parents, key = text.path
        for parent in parents:
            holder = holder[parent]
        before = holder[key]
        inline = before.replace(END_OF_REASONING, mark + END_OF_REASONING, 1)
        holder[key] = inline if text.is_inline else mark + before + mark
        if text.path[0] in REASONING_KEYS:  # a row may repeat it under each name that templates read
            holder |= {other: holder[key] for other in REASONING_KEYS if holder.get(other) == before}
    return marked


def _tried(render: Render, messages: Sequence[Message], options: Mapping[str, Any]) -> str | None:
    try:
        return render(messages, options)
    except RenderFailed:
        return None
