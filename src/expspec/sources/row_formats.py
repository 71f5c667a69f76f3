"""Converting rows in the ShareGPT and Alpaca formats to TRL's, and reading OpenAI's `weight`."""

import json
from dataclasses import dataclass
from typing import Any

from expspec.sources.parts import CONVERSATIONS, lifted
from expspec.sources.rows import Row

Message = dict[str, Any]
TRAINED_ON = (*CONVERSATIONS, "text", "input_ids")

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


@dataclass(frozen=True)
class Formats:
    """Which conversions apply.

    Rows for an environment are not read as Alpaca. A `system` column is left alone if the spec pins a `prompt`.
    """

    alpaca: bool = False
    system_column: bool = False

    def converted(self, row: Row) -> Row:
        """Raises ValueError for a row that is in one of the formats, and malformed."""
        if "conversations" in row and row.get("messages") is None:
            row = self._from_sharegpt(row, "conversations")
        elif "messages" in row:
            first = row["messages"][0] if isinstance(row["messages"], list) and row["messages"] else None
            if isinstance(first, dict) and "from" in first and "role" not in first:
                row = self._from_sharegpt(row, "messages")
        elif self.alpaca and "instruction" in row and _is_alpaca(row):
            row = self._from_alpaca(row)
        return lifted(row)

    def _from_sharegpt(self, row: Row, column: str) -> Row:
        turns = row[column]
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            return row
        messages = [_message(turn) if "from" in turn else turn for turn in turns]
        if not any(message.get("role") == "system" for message in messages[:1]):
            messages = [*self._system(row), *messages]
        row = {name: value for name, value in row.items() if name != column} | {"messages": messages}
        return row | {"tools": _tools(row["tools"])} if isinstance(row.get("tools"), str) else row

    def _from_alpaca(self, row: Row) -> Row:
        history = row.get("history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise ValueError("`history` must be a list of [instruction, answer] pairs.")
        prompt = self._system(row)
        for question, answer in history:
            prompt += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        parts = [str(row[name]) for name in ("instruction", "input") if row.get(name) not in (None, "")]
        prompt.append({"role": "user", "content": "\n".join(parts)})
        return row | {"prompt": prompt, "completion": [{"role": "assistant", "content": str(row["output"])}]}

    def _system(self, row: Row) -> list[Message]:
        system = row.get("system")
        is_given = self.system_column and isinstance(system, str) and system
        return [{"role": "system", "content": system}] if is_given else []


def _is_alpaca(row: Row) -> bool:
    has_texts = isinstance(row["instruction"], str) and isinstance(row.get("output"), str | int | float)
    return has_texts and all(row.get(name) is None for name in TRAINED_ON)


def _message(turn: dict[str, Any]) -> Message:
    speaker = turn["from"]
    message: Message
    if speaker == "function_call":
        message = {"role": "assistant", "content": "", "tool_calls": _tool_calls(turn.get("value"))}
    else:
        message = {"role": _ROLES.get(str(speaker), speaker), "content": turn.get("value")}
    return message | {"weight": 0} if message["role"] == "assistant" and turn.get("weight") == 0 else message


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    parsed = _parsed(value)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise ValueError("A `function_call` turn must hold JSON with `name` and `arguments`.")
    functions = ({"name": call["name"], "arguments": _parsed(call.get("arguments", {}))} for call in calls)
    return [{"type": "function", "function": function} for function in functions]


def _tools(text: str) -> Any:
    """ShareGPT lists bare functions as JSON text, and chat templates expect each inside a tool."""
    tools = _parsed(text) if text.strip() else []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("`tools` must hold a JSON list of functions.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def is_untrained(message: Message) -> bool:
    """Whether this is an assistant turn with OpenAI's `weight: 0`."""
    return message.get("weight") == 0 and message.get("role") == "assistant"


def with_format_of(new: Row, row: Row) -> Row:
    """Merge new columns into a row. If they are a row format of their own, the row's earlier format is removed."""
    if "text" in new and not new.keys() & {"prompt", "messages"}:
        outdated: tuple[str, ...] = (*CONVERSATIONS, "conversations")
    elif "messages" in new and "completion" not in new:
        outdated = ("completion",)
    else:
        outdated = ()
    return {name: value for name, value in row.items() if name not in outdated} | new
