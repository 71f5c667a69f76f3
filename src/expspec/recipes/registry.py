"""Finding the functions behind a recipe's reward names in the code around it. The code is parsed, never run."""

import ast
import contextlib
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.recipes.recipe import Recipe
from expspec.spec.pins import clone_top

_MOST_FOLDERS = 500
_MOST_BYTES = 1 << 20
_NOT_SOURCE = ("site-packages", "node_modules", "tests", "wandb", "__pycache__")
_Modules = dict[Path, ast.Module]


@dataclass(frozen=True)
class Registered:
    """Where a reward's name is defined. `function` is None if it is built in a way that only running would show.

    `arguments` are those of a factory, and `keys` the recipe's keys that supplied them.
    """

    file: Path
    line: int
    function: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    keys: tuple[str, ...] = ()


def find_rewards(recipe: Recipe, names: Sequence[str]) -> dict[str, Registered]:
    """Look the names up in the one dictionary that has them all, as in open-r1, or else as functions' own names."""
    if not names:
        return {}
    modules = dict(_modules(_root(recipe)))
    tables = [
        (file, table) for file, module in modules.items() for table in _tables(module) if set(names) <= set(table)
    ]
    if len(tables) == 1:
        file, table = tables[0]
        return {name: _entry(recipe, modules, file, table[name]) for name in names}
    if tables:
        return {name: Registered(tables[0][0], tables[0][1][name].lineno) for name in names}
    of_rewards = {file: module for file, module in modules.items() if "reward" in file.stem}
    return {name: found for name in names if (found := _definition(of_rewards, name))}


def _root(recipe: Recipe) -> Path:
    folder = recipe.path.absolute().parent
    top = clone_top(folder)
    return Path.cwd() if top == folder and folder.is_relative_to(Path.cwd()) else top


def _modules(root: Path) -> Iterator[tuple[Path, ast.Module]]:
    """The Python files that mention rewards."""
    for folder, inner, files in itertools.islice(os.walk(root), _MOST_FOLDERS):
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name not in _NOT_SOURCE)
        for file in (Path(folder, name) for name in sorted(files) if name.endswith(".py")):
            with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if file.is_file() and file.stat().st_size <= _MOST_BYTES and b"reward" in (code := file.read_bytes()):
                    yield file, ast.parse(code)


def _tables(module: ast.Module) -> Iterator[dict[Any, ast.expr]]:
    """The dictionaries that are assigned to a name with `reward` in it, and that hold code."""
    for node in ast.walk(module):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if "reward" in ast.unparse(target).lower():
                pairs = zip(node.value.keys, node.value.values, strict=True)
                yield {k.value: v for k, v in pairs if isinstance(k, ast.Constant) and not isinstance(v, ast.Constant)}


def _definition(modules: _Modules, name: str) -> Registered | None:
    """The function or class of this name, if exactly one file defines it."""
    found = [
        Registered(file, node.lineno, name)
        for file, module in modules.items()
        for node in module.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and node.name == name
    ]
    return found[0] if len(found) == 1 else None


def _entry(recipe: Recipe, modules: _Modules, file: Path, value: ast.expr) -> Registered:
    """A table's entry: a function's name, or a call of a factory with keyword arguments."""
    unclear = Registered(file, value.lineno)
    call = value if isinstance(value, ast.Call) else None
    named = call.func if call else value
    if not isinstance(named, ast.Name) or (call and (call.args or not call.keywords)):
        return unclear
    defined = _definition({file: modules[file]}, named.id) or _definition(modules, named.id)
    if defined is None or call is None:
        return defined or unclear
    try:
        arguments = {keyword.arg: _argument(recipe, modules, keyword.value) for keyword in call.keywords}
    except ValueError:
        return unclear
    if None in arguments:
        return unclear
    keys = tuple(keyword.value.attr for keyword in call.keywords if isinstance(keyword.value, ast.Attribute))
    return Registered(defined.file, defined.line, named.id, {str(k): v for k, v in arguments.items()}, keys)


def _argument(recipe: Recipe, modules: _Modules, value: ast.expr) -> Any:
    """A constant, or a script argument from the recipe or else from its dataclass. Raises ValueError for the rest."""
    if not isinstance(value, ast.Attribute):
        return ast.literal_eval(value)
    if (given := recipe.peek(value.attr)) is not None:
        return given
    defaults = [
        _default(node.value)
        for module in modules.values()
        for owner in module.body
        if isinstance(owner, ast.ClassDef)
        for node in owner.body
        if isinstance(node, ast.AnnAssign) and node.value and ast.unparse(node.target) == value.attr
    ]
    (default,) = defaults  # none, or several, is a ValueError too
    return default


def _default(value: ast.expr) -> Any:
    if isinstance(value, ast.Call):
        (value,) = (keyword.value for keyword in value.keywords if keyword.arg == "default")
    return ast.literal_eval(value)
