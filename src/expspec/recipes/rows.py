"""Writing the `template` of an imported data source."""

import json
import keyword
import re
from collections.abc import Sequence
from typing import Any

_JINJA_WORDS = ("row", "true", "false", "none", "self")


def variable(name: str) -> str:
    """A column, inside a Jinja expression."""
    is_plain = name.isidentifier() and not keyword.iskeyword(name) and name not in _JINJA_WORDS
    return name if is_plain else f"row[{name!r}]"


def optional(name: str) -> str:
    """A column that the data may lack, inside a Jinja expression."""
    return f"row.get({name!r})"


def column(name: str) -> str:
    return f"{{{{ {variable(name)} }}}}"


def literal(text: str) -> str:
    """A template that gives exactly this text."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if re.search(r"\{[{%#]|\r|\{$", text) else text


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def exchange(
    question: Sequence[str], answer: str | None, system: str | None = None, *, as_messages: bool = False
) -> dict[str, Any]:
    """A template for one exchange. The user's turn is the first column of `question`, and the second if it is set."""
    first, *rest = question
    extra = "".join(f"{{% if {optional(name)} %}}\n{column(name)}{{% endif %}}" for name in rest)
    asked = [message("user", column(first) + extra)]
    answered = [message("assistant", column(answer))] if answer else []
    if system is None:
        return {"messages": asked + answered} if as_messages else _prompt_completion(asked, answered)
    texts = (
        f"[{', '.join([variable(first), *map(optional, rest)])}] | select | join('\\n')" if rest else variable(first)
    )
    turns = [f"dict(role='user', content={texts})"]
    if as_messages and answer:
        turns.append(f"dict(role='assistant', content={variable(answer)} | string)")
    opening = f"([dict(role='system', content={variable(system)})] if {optional(system)} else [])"
    conversation = f"{{{{ {opening} + [{', '.join(turns)}] }}}}"
    return {"messages": conversation} if as_messages else _prompt_completion(conversation, answered)


def _prompt_completion(prompt: Any, completion: list[dict[str, str]]) -> dict[str, Any]:
    return {"prompt": prompt, "completion": completion} if completion else {"prompt": prompt}
