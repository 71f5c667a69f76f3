"""A dataset's `template`: new columns whose texts are sandboxed Jinja over a row."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from expspec.core.errors import RuleViolation
from expspec.core.text import closest, join_words
from expspec.sources.row_formats import with_format_of
from expspec.sources.rows import Row
from expspec.sources.rules import ROWS_SHAPED

_Leaf = Callable[[Row], Any]
_ONE_EXPRESSION = re.compile(r"\{\{((?:(?!\}\}).)*)\}\}", re.DOTALL)
_TEXT_KEYS = ("prompt", "completion", "text", "content")


class TemplateFailed(Exception):
    """The template cannot be applied to a row."""

    def __init__(self, message: str, field: str, fix: str | None) -> None:
        super().__init__(message)
        self.field, self.fix = field, fix


class RowTemplate:
    """A compiled template. `variables` are the names that it reads. Raises RuleViolation if it does not parse."""

    def __init__(self, template: Mapping[str, Any], field: str) -> None:
        self._jinja = ImmutableSandboxedEnvironment(
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=True,
            finalize=lambda value: "" if value is None else value,
        )
        # Both would give other rows at each launch.
        del self._jinja.filters["random"], self._jinja.globals["lipsum"]
        self._jinja.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)
        self.variables: set[str] = set()
        self._render = self._compiled(dict(template), field)

    def applied(self, row: Row) -> Row:
        return with_format_of(self._render({"row": row, **row}), row)

    def _compiled(self, value: Any, field: str) -> _Leaf:
        if isinstance(value, dict):
            leaves = {key: self._compiled(item, f"{field}.{key}") for key, item in value.items()}
            return lambda row: {key: leaf(row) for key, leaf in leaves.items()}
        if isinstance(value, list):
            items = [self._compiled(item, f"{field}.{index}") for index, item in enumerate(value)]
            return lambda row: [leaf(row) for leaf in items]
        if not isinstance(value, str):
            return lambda row: str(value) if value is not None and field.endswith(".content") else value
        return self._leaf(value, field) if "{" in value else lambda row: value

    def _leaf(self, text: str, field: str) -> _Leaf:
        try:
            names = jinja2.meta.find_undeclared_variables(self._jinja.parse(text))
            template = self._jinja.from_string(text)
            match = _ONE_EXPRESSION.fullmatch(text)
            expression = match and self._jinja.compile_expression(match[1].strip("-"), undefined_to_none=False)
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            message = f"The template does not parse: {str(error).rstrip('.')}."
            fix = "Write a column as `{{ name }}`, and put literal braces between `{% raw %}` and `{% endraw %}`."
            raise RuleViolation(ROWS_SHAPED.fail(message, fix=fix, field=field)) from None
        self.variables |= names
        is_text = field.rpartition(".")[2] in _TEXT_KEYS

        def render(row: Row) -> Any:
            try:
                if expression:
                    value = expression(row)
                    is_data = isinstance(value, int | float | bytes | None) and not is_text
                    if isinstance(value, str) or is_data or (isinstance(value, list | dict) and _fits(value, is_text)):
                        return value
                return template.render(row)
            except Exception as error:  # an expression can raise anything that Python can
                raise _failure(error, field, names, row) from None

        return render


def _fits(value: list[Any] | dict[str, Any], is_text: bool) -> bool:
    """In place of a text, only a list of messages or of content parts stays a list."""
    return not is_text or (isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value))


def _failure(error: Exception, field: str, names: set[str], row: Row) -> TemplateFailed:
    columns = [name for name in row if name != "row"]
    if isinstance(error, jinja2.UndefinedError) and (unknown := sorted(names - row.keys())):
        match = closest(unknown[0], columns)
        fix = f"Did you mean `{match}`?" if match else f"The columns are {join_words(columns, 'and')}."
        return TemplateFailed(f"The template uses `{unknown[0]}`, which is not a column.", field, fix)
    return TemplateFailed(f"The template fails on this row: {str(error).rstrip('.')}.", field, None)
