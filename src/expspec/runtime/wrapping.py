"""Patching live objects without subclassing, which also works on a trainer that the user built."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def listen(owner: Any, method: str, listener: Callable[..., None], *, with_keywords: bool = False) -> None:
    """After each call of the method, call `listener(result, *arguments)`, and pass on its keywords only if asked."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        listener(result, *arguments, **(keywords if with_keywords else {}))
        return result

    setattr(owner, method, wrapped)


@contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes of an object temporarily. An attribute that it did not have is None afterwards."""
    before = {name: getattr(owner, name, None) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
