"""Reading JSON that expspec stored back into its dataclasses."""

import functools
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter

T = TypeVar("T")


def parse_stored(kind: type[T], data: Any) -> T:
    """Parse stored JSON into a dataclass, ignoring keys that a later release added.

    Raises ValueError on a wrong type, a missing key, NaN or infinity.
    """
    (value,) = _adapter(kind).validate_python((data,))  # type: ignore[arg-type]
    return value


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """A pydantic adapter for `tuple[kind]`, since an adapter for a bare dataclass takes no config."""
    return TypeAdapter(tuple[kind], config=ConfigDict(allow_inf_nan=False))
