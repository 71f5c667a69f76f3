"""Strict and canonical JSON, and atomic file writes."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def to_jsonable(value: Any) -> Any:
    """`value` as JSON types. NaN and the infinities become the strings "nan", "inf" and "-inf"."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, (dict, Mapping)):
        return {str(key): item if type(item) is int else to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((to_jsonable(item) for item in value), key=str)
    if hasattr(value, "tolist"):
        return to_jsonable(value.tolist())
    return str(value)


def dumps(value: Any, *, indent: int | None = None) -> str:
    if indent:
        return _indented(to_jsonable(value), "\n", " " * indent)
    return json.dumps(to_jsonable(value), allow_nan=False, separators=(",", ":"))


def _indented(value: Any, margin: str, step: str) -> str:
    """What `json.dumps` writes with `indent`, but with its C encoder for each innermost list and object."""
    if not (value and isinstance(value, (dict, list))):
        return _encoder("")(value)
    inner = margin + step
    if {dict, list}.isdisjoint(map(type, value.values() if isinstance(value, dict) else value)):
        body = _encoder(inner)(value)[1:-1]
    elif isinstance(value, dict):
        body = f",{inner}".join(f"{_encoder('')(key)}: {_indented(item, inner, step)}" for key, item in value.items())
    else:
        body = f",{inner}".join(_indented(item, inner, step) for item in value)
    return f"{{{inner}{body}{margin}}}" if isinstance(value, dict) else f"[{inner}{body}{margin}]"


@functools.cache
def _encoder(margin: str) -> Callable[[Any], str]:
    return json.JSONEncoder(separators=(f",{margin}", ": "), check_circular=False, allow_nan=False).encode


def canonical(value: Any) -> str:
    """Serialize a value for hashing: sorted keys, no spaces, and 1.0 written as 1."""
    return json.dumps(_floats_as_ints(to_jsonable(value)), sort_keys=True, separators=(",", ":"), allow_nan=False)


def digest_of(value: Any) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace `path` atomically. Keeps its permissions and follows a symlink."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _floats_as_ints(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {key: _floats_as_ints(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_floats_as_ints(item) for item in value]
    return value
