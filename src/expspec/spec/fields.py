"""Flattening a spec into a table of fields, for the digest, `diff` and `verify`."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic.fields import FieldInfo

from expspec.core.jsonio import digest_of, to_jsonable
from expspec.spec.base import Kind, Section, marker, section_in
from expspec.spec.model import Spec
from expspec.spec.pins import Context, Pinned
from expspec.spec.trl_keys import EXECUTION_KEYS


@dataclass(frozen=True)
class Entry:
    """A field's value as JSON. `is_default` fields are not in the digest, so new fields keep old digests valid."""

    kind: Kind
    value: Any
    is_default: bool = False
    alternatives: tuple[Any, ...] = field(default=(), compare=False)
    """Other values that the job may use, because the spec leaves the field unset."""


def entries(spec: Spec, context: Context) -> dict[str, Entry]:
    """Every field by dotted path.

    A source or function is one entry, its identity. An optional section that is present has an entry `true`.
    """
    table: dict[str, Entry] = {}
    for path, kind, value, info in _walk(spec, "", "experiment"):
        if isinstance(value, Pinned):
            table[path] = Entry(kind, value.identity(context))
        elif isinstance(value, Section):
            if info.default is None and path != spec.method:
                table[path] = Entry(kind, True)
        elif path == "trl":
            for key, item in value.items():
                table[f"trl.{key}"] = Entry("execution" if key in EXECUTION_KEYS else kind, to_jsonable(item))
        elif path == "target.attention" and not spec.target.chooses_attention:
            table[path] = Entry(kind, value, value == info.default, alternatives=("eager",))
        elif path == "eval.every" and spec.eval and spec.eval.selects:  # it decides which weights are exported
            table[path] = Entry("experiment", value, value is None)
        elif path == "stack":
            table.update({f"stack.{package}": Entry(kind, version) for package, version in value.items()})
        else:
            table[path] = Entry(kind, to_jsonable(value), value == info.default)
    return table


def digest(table: dict[str, Entry]) -> str:
    return digest_of({path: e.value for path, e in table.items() if e.kind == "experiment" and not e.is_default})


def pinned(spec: Spec) -> dict[str, Pinned]:
    """Every source and function by dotted path."""
    return {path: value for path, _, value, _ in _walk(spec, "", "experiment") if isinstance(value, Pinned)}


def own_settings(section: Section, but: Collection[str] = ()) -> dict[str, Any]:
    """The values of a section's own experiment fields: without its pins, its labels and the sections inside it."""
    plain = (
        name for name, info, has_sections in _settings(type(section)) if not (has_sections or marker(info, "kind"))
    )
    return {name: getattr(section, name) for name in plain if name not in but}


def item_path(path: str, index: int, length: int) -> str:
    """The dotted path of a list item. A single training dataset, `filter` or `map` has no index."""
    is_usually_single = path == "data.train" or path.endswith((".filter", ".map"))
    return path if is_usually_single and length == 1 else f"{path}.{index}"


@functools.cache
def declared(
    section: type[Section] = Spec, prefix: str = "", kind: Kind = "experiment"
) -> dict[str, tuple[Kind, FieldInfo]]:
    """Every field that a spec can have, with its kind, by dotted path without list indices."""
    table: dict[str, tuple[Kind, FieldInfo]] = {}
    for name, info in section.model_fields.items():
        own = marker(info, "kind") or kind
        table[prefix + name] = (own, info)
        if inner := section_in(info.annotation):
            table.update(declared(inner, f"{prefix}{name}.", own))
    return table


@functools.cache
def _settings(section: type[Section]) -> list[tuple[str, FieldInfo, bool]]:
    """A section's fields except its pins, each with a flag that says whether it contains sections."""
    own = section.model_fields.items()
    return [(name, info, section_in(info.annotation) is not None) for name, info in own if not marker(info, "pin")]


def _walk(section: Section, prefix: str, kind: Kind) -> Iterator[tuple[str, Kind, Any, FieldInfo]]:
    for name, info, has_sections in _settings(type(section)):
        path, own, value = prefix + name, marker(info, "kind") or kind, getattr(section, name)
        if not has_sections:
            yield path, own, value, info
            continue
        if isinstance(value, tuple):
            items = {item_path(path, index, len(value)): item for index, item in enumerate(value)}
        elif isinstance(value, dict):
            items = {f"{path}.{key}": item for key, item in value.items()}
        else:
            items = {} if value is None else {path: value}
        for inner_path, item in items.items():
            yield inner_path, own, item, info
            yield from _walk(item, f"{inner_path}.", own)
