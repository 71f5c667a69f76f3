"""Error messages for missing optional dependencies."""

import sys
from collections.abc import Iterable
from importlib.util import find_spec

from expspec.core.errors import ExpspecError
from expspec.core.text import join_words


def how_to_install(extras: Iterable[str]) -> str:
    """The command that installs these extras. It uses a clone, since anyone could take the name expspec on PyPI."""
    return f"In a clone of expspec, run `pip install '.[{','.join(extras)}]'`."


def require_extra(extra: str, work: str, *modules: str) -> None:
    """Raise ExpspecError unless the modules are installed. Does not import them."""
    if missing := [module for module in modules if find_spec(module) is None]:
        message = f"{work} needs {join_words(missing, 'and')}, which {sys.executable} lacks."
        raise ExpspecError(message, fix=how_to_install([extra]))
