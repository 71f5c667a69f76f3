"""Rendering the Jinja templates of a bundle. An undefined name is an error."""

import functools
import json
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2


def render(template: str, **values: Any) -> bytes:
    return _environment().get_template(f"{template}.j2").render(**values).encode()


def slug(name: str) -> str:
    """Turn a spec's name into a safe file name."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("-.") or "experiment"


def shell(value: object) -> str:
    """Quote a value as one bash word on one line.

    Text with shell syntax in it gets $'…', which shellcheck also reads as plain text.
    """
    text = str(value)
    if text.isascii() and text.isprintable() and not re.search(r"[$`'\\~]", text):
        return shlex.quote(text)
    plain = {byte for byte in range(32, 127) if chr(byte) not in "'\\`"}
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in text.encode()) + "'"


def template_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel, in_checkout = package / "templates", package.parents[1] / "templates"
    return in_wheel if in_wheel.is_dir() else in_checkout


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template_folder()),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["shell"] = shell
    environment.filters["json"] = json.dumps
    return environment
