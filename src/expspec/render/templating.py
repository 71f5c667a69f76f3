"""The Jinja environment. Templates place values and do no arithmetic; an unknown name is an error."""

import functools
import json
import shlex
from pathlib import Path
from typing import Any

import jinja2


def render(template: str, **values: Any) -> bytes:
    return _environment().get_template(f"{template}.j2").render(**values).encode()


@functools.cache
def _environment() -> jinja2.Environment:
    package = Path(__file__).resolve().parents[1]
    in_wheel, in_checkout = package / "templates", package.parents[1] / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(in_wheel if in_wheel.is_dir() else in_checkout),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["shell"] = lambda value: shlex.quote(str(value))
    environment.filters["json"] = json.dumps
    return environment
