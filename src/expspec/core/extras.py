"""What to say when a package of one of expspec's extras is missing."""

import sys
from collections.abc import Iterable
from importlib.util import find_spec

from expspec.core.errors import ExpspecError
from expspec.core.text import join_words


def how_to_install(extras: Iterable[str]) -> str:
    """Never by name: expspec is not on PyPI, where the name could be anyone's."""
    return f"In a clone of expspec, run `pip install '.[{','.join(extras)}]'`."


def require_extra(extra: str, work: str, *modules: str) -> None:
    """Raises ExpspecError unless the modules can be imported. None of them is."""
    if lacking := [module for module in modules if find_spec(module) is None]:
        message = f"{work} needs {join_words(lacking, 'and')}, which {sys.executable} lacks."
        raise ExpspecError(message, fix=how_to_install([extra]))
