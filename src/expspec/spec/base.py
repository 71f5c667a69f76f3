"""The base class of spec sections, field declarations, and the types that parse YAML scalars."""

import functools
import math
import os
import re
import types
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic.fields import FieldInfo

from expspec.spec.tree import Scalar

Kind = Literal["experiment", "execution", "label"]
T = TypeVar("T")

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


def setting(
    default: Any = ...,
    *,
    doc: str,
    kind: Kind | None = None,
    trl: str | tuple[str, ...] = (),
    pin: bool = False,
    **constraints: Any,
) -> Any:
    """Declare a field.

    `kind` defaults to that of the enclosing section, and to `experiment` at the top. `trl` gives TRL's names for the
    setting: they are rejected under `trl:`, and errors suggest this field instead. `pin` marks a field that only
    locates or fingerprints a source; the source's identity replaces it in digests and diffs.
    """
    extra: dict[str, Any] = {"x-kind": kind, "x-trl": [trl] if isinstance(trl, str) else list(trl), "x-pin": pin}
    return Field(default, description=doc, json_schema_extra={k: v for k, v in extra.items() if v}, **constraints)


def marker(info: FieldInfo, name: str) -> Any:
    """The `kind`, `trl` or `pin` argument that was passed to `setting`."""
    extra = info.json_schema_extra
    return extra.get(f"x-{name}") if isinstance(extra, dict) else None


class Section(BaseModel):
    """A section of a spec. It validates types and ranges only; checks across fields are rules in `plan`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _as_typed(cls, data: Any) -> Any:
        """Treat `null` as the default for a field that is not nullable, and match choices case-insensitively."""
        if not isinstance(data, dict):
            return data
        result = {}
        for name, value in data.items():
            shape = _shapes(cls).get(name, _UNKNOWN)
            if shape.none_is_null and isinstance(value, Scalar) and value.lower() == "none":
                value = None
            if value is not None or shape.nullable:
                result[name] = shape.normalized(value)
        return result


class MethodSection(Section):
    """The settings of one training method. `needs` names the fields to give if the section cannot be left out."""

    needs: ClassVar[str | None] = None

    def with_defaults(self, batch_size: int | None) -> tuple[Self, int]:
        """The section with its derived defaults filled in, and the global batch size if `batch_size` is not set."""
        return self, batch_size or 8


class _Shape(NamedTuple):
    """The values that a field accepts. `none_is_null` if the text `None` can only mean null."""

    nullable: bool
    none_is_null: bool
    choices: dict[str, Any]

    def normalized(self, value: Any) -> Any:
        if self.choices and isinstance(value, list):
            return [self.normalized(item) for item in value]
        return self.choices.get(_fold(value), value) if self.choices and isinstance(value, str) else value


_UNKNOWN = _Shape(True, False, {})


def alternatives(annotation: Any) -> Iterator[Any]:
    """The types that an annotation allows, without `Annotated` and unions."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif origin in (Union, types.UnionType):
        for option in get_args(annotation):
            yield from alternatives(option)
    else:
        yield annotation


def section_in(annotation: Any) -> type[Section] | None:
    """The section class of a field, or of the items of a list or mapping field."""
    for option in alternatives(annotation):
        if get_origin(option) in (tuple, dict):
            return section_in(get_args(option)[get_origin(option) is dict])
        if isinstance(option, type) and issubclass(option, Section):
            return option
    return None


def choices_in(annotation: Any) -> list[Any]:
    return [value for option in alternatives(annotation) if get_origin(option) is Literal for value in get_args(option)]


@functools.cache
def _shapes(section: type[Section]) -> dict[str, _Shape]:
    shapes = {}
    for name, info in section.model_fields.items():
        options = list(alternatives(info.annotation))
        items = [get_args(option)[0] for option in options if get_origin(option) is tuple]
        choices = {_fold(str(choice)): choice for kind in (*options, *items) for choice in choices_in(kind)}
        nullable = type(None) in options
        may_be_empty = nullable or (bool(choices) and info.default == ())
        shapes[name] = _Shape(nullable, may_be_empty and str not in options and "none" not in choices, choices)
    return shapes


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower().replace("_", "-")


def whole_number(value: Any) -> Any:
    """Parse an integer such as `4,041`, `1e3` or `20.0`. Rejects booleans, and `1.000`, which depends on locale."""
    if isinstance(value, bool):
        raise ValueError("must be a whole number")
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
            raise ValueError(f"must be written as {text[:-4]} or as {text.replace('.', '')}")
        if re.fullmatch(r"[1-9]\d{0,2}([,_' \xa0\u202f]\d{3})+", text):
            text = re.sub(r"\D", "", text)
        if len(text) < 40 and _NUMBER.fullmatch(text) and Decimal(text) == Decimal(text).to_integral_value():
            if abs(Decimal(text)) >= 2**63:
                raise ValueError("is too large")
            return int(Decimal(text))
        if len(text) >= 40:
            raise ValueError("must be a whole number")
    return value


def free_value(value: Any) -> Any:
    """Infer the type of a free-form value: quoted text stays text, and unquoted text may be a number or a boolean."""
    if isinstance(value, dict):
        return {str(key): free_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [free_value(item) for item in value]
    if not isinstance(value, Scalar):
        return value
    if not value.quoted and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if not value.quoted and len(value) < 40 and _NUMBER.fullmatch(value) and not re.match(r"[-+]?0\d", value):
        number = int(value) if value.lstrip("+-").isdecimal() else float(value)
        return number if math.isfinite(number) else str(value)
    return str(value)


def rebase(value: Any, text: str | None = None) -> Any:
    """Make a path relative to the loaded spec, even if it was written in a file that the spec extends."""
    if not isinstance(value, Scalar):
        return value if text is None else text
    path = str(value if text is None else text).replace("\\", "/")
    if not path or "\0" in path:
        raise ValueError("must be a path")
    return os.path.normpath(path if path.startswith("~") else os.path.join(value.folder, path))


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _interval(value: Any, handler: Any) -> Any:
    """Give one error, where pydantic would give one for each alternative."""
    try:
        return handler(value)
    except ValidationError:
        raise ValueError("must be `epoch` or a whole number of steps, at least 1") from None


Count = Annotated[int, Field(ge=1), BeforeValidator(whole_number)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(whole_number)]
Interval = Annotated[Count | Literal["epoch"], WrapValidator(_interval)]
Share = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
LocalPath = Annotated[str, BeforeValidator(rebase)]
FreeMapping = Annotated[dict[str, Any], BeforeValidator(free_value)]
Many = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
"""A list. A single item may be written without the brackets."""
