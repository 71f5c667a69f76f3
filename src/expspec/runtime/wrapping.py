"""Listening to a live trainer's methods without subclassing it, so that a user's own trainer can be watched too."""

import functools
from collections.abc import Callable
from typing import Any


def listen(owner: Any, method: str, listener: Callable[..., None]) -> None:
    """After each call of the method, call `listener(result, *arguments)`. Keywords are not passed on."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        listener(result, *arguments)
        return result

    setattr(owner, method, wrapped)
