"""Finding the text with which a chat template closes the assistant's turn, without transformers.

Run as a module, it reads the template and its variables as JSON, and prints that text.
"""

import contextlib
import functools
import json
import subprocess
import sys
from collections.abc import Mapping
from datetime import datetime

_ANSWER = "expspec-answer"
_SECONDS, _BYTES = 3, 2**30


def closing_text(template: str, variables: Mapping[str, str], *, trusted: bool = False) -> str:
    """What follows the last answer of a conversation; empty if the template does not render.

    A template that is not `trusted` is rendered in a subprocess, with limits on its time and memory.
    """
    return _render(template, variables) if trusted else _render_apart(json.dumps([template, variables]))


@functools.lru_cache(maxsize=16)
def _render_apart(request: str) -> str:
    command = [sys.executable, "-P", __file__]
    done = subprocess.run(command, input=request, capture_output=True, text=True, errors="replace", check=False)
    return "" if done.returncode else str(json.loads(done.stdout))


def _render(template: str, variables: Mapping[str, str]) -> str:
    from jinja2 import nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """The tag with which a template marks the assistant's tokens."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    environment.filters["tojson"] = json.dumps
    given = {**variables, "add_generation_prompt": False, "tools": None, "strftime_now": datetime.now().strftime}
    for as_parts in (False, True):  # the template of a vision-language model may take only a list of parts
        texts = {"user": "question", "assistant": _ANSWER}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
            for role, text in texts.items()
        ]
        with contextlib.suppress(Exception):  # a template can raise anything
            _, answer, closing = environment.from_string(template).render(given, messages=messages).rpartition(_ANSWER)
            if answer:
                return closing[:1000]
    return ""


if __name__ == "__main__":
    import resource

    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, _SECONDS), (resource.RLIMIT_AS, _BYTES)):
        with contextlib.suppress(ValueError, OSError):  # it is already lower, or the system does not have it
            resource.setrlimit(limit, (most, most))
    print(json.dumps(_render(*json.load(sys.stdin))))
