"""Reading JSON that expspec stored back into its dataclasses."""

import functools
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter

T = TypeVar("T")


def parse_stored(kind: type[T], data: Any) -> T:
    """Raises ValueError on a wrong type, a missing key, NaN or infinity.

    Keys that a later release added are ignored.
    """
    (value,) = _adapter(kind).validate_python((data,))  # type: ignore[arg-type]
    return value


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """Inside a tuple, since an adapter of a bare dataclass takes no config."""
    return TypeAdapter(tuple[kind], config=ConfigDict(allow_inf_nan=False))
