"""Chat templates, in a Jinja sandbox with the settings and functions that transformers gives them."""

import functools
import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from expspec.core.secrets import redact
from expspec.plan.rendering.errors import RenderFailed
from expspec.sources.row_formats import Message
from expspec.sources.sample import REASONING_KEYS

Span = tuple[int, int]
_LONGEST_CAUSE = 200


class _Generation(Extension):
    """The `{% generation %}` tag. It notes where in the output each of its blocks lies."""

    tags = {"generation"}  # noqa: RUF012

    def __init__(self, environment: jinja2.Environment) -> None:
        super().__init__(environment)
        self.written = 0
        self.spans: list[Span] = []

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("block"), [], [], body).set_lineno(line)

    def block(self, caller: Callable[[], str]) -> str:
        text = caller()
        self.spans.append((self.written, self.written + len(text)))
        return text


class ChatTemplate:
    def __init__(self, source: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        (self._generation,) = (each for each in environment.extensions.values() if isinstance(each, _Generation))
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = error.lineno if isinstance(error, jinja2.TemplateSyntaxError) else 1
            message = f"The chat template does not parse, at its line {line}: {_cause(error)}"
            raise RenderFailed(message, fix="Correct the template.", line=line) from None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> tuple[str, list[Span]]:
        """The text, and where its `{% generation %}` blocks lie. Raises RenderFailed."""
        generation, parts = self._generation, []
        generation.written, generation.spans = 0, []
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        try:
            for part in self._template.generate({**defaults, **variables, "messages": list(map(_given, messages))}):
                parts.append(part)
                generation.written += len(part)
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
            place = f", at its line {frames[-1].lineno}" if frames else ""
            raise RenderFailed(f"The chat template raises an error{place}: {_cause(error)}") from None
        return "".join(parts), generation.spans


@functools.lru_cache(maxsize=8)
def compiled(source: str) -> ChatTemplate:
    """Raises RenderFailed if the template does not parse."""
    return ChatTemplate(source)


def _given(message: Message) -> Message:
    """A message as transformers hands it to a template: no null values, and its reasoning under the usual names."""
    message = {key: value for key, value in message.items() if value is not None}
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    return message if reasoning is None else {"thinking": reasoning} | message | {"reasoning_content": reasoning}


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _cause(error: BaseException) -> str:
    text = " ".join(redact(str(getattr(error, "message", None) or error) or type(error).__name__).split())
    return text[:_LONGEST_CAUSE] + "…" if len(text) > _LONGEST_CAUSE else text.rstrip(".") + "."
