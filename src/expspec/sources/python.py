"""Inspecting the definitions in a Python file without running it."""

import ast
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.text import closest, display_path, join_words
from expspec.sources.nested import find_nested
from expspec.sources.rules import FUNCTION_EXISTS


@dataclass(frozen=True)
class Signature:
    """The parameters of a plain, undecorated function."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_any_keyword: bool


def find(path: Path, name: str, *, in_script: bool = False) -> Signature | None:
    """The signature of `name` in the file, or None if it cannot be determined statically.

    With `in_script`, it may also be a lambda or be defined inside a function.
    """
    definitions = dict(_definitions(parse(path).body))
    if name not in definitions and (nested := find_nested(parse(path), name, path)):
        if in_script:
            definitions[name] = nested.node
        elif "*" not in definitions:
            kind = f"defined inside `{nested.outer.name}`" if nested.outer else "a lambda"
            message, line = f"`{name}` is {kind}, so it cannot be imported.", nested.statement.lineno
            fix = "Add `definitions_only: true` to the function."
            raise RuleViolation(FUNCTION_EXISTS.fail(message, fix=fix, file=display_path(path), line=line))
    if name not in definitions and "*" not in definitions:
        _refuse_nested(path, name)
        own = [key for key, node in definitions.items() if isinstance(node, _CALLABLES)]
        match = closest(name, own)
        fix = f"Did you mean `{match}`?" if match else f"It defines {join_words(own, 'and') or 'no function or class'}."
        raise RuleViolation(FUNCTION_EXISTS.fail(f"{display_path(path)} does not define `{name}`.", fix=fix))
    node = definitions.get(name)
    if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant):
        raise RuleViolation(FUNCTION_EXISTS.fail(f"`{name}` in {display_path(path)} is a constant, not a function."))
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return None
    if not isinstance(node, ast.Lambda) and node.decorator_list:
        return None
    positional = [*node.args.posonlyargs, *node.args.args]
    required = positional[: len(positional) - len(node.args.defaults)]
    required += [arg for arg, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True) if not default]
    names = tuple(arg.arg for arg in (*positional, *node.args.kwonlyargs))
    return Signature(names, tuple(arg.arg for arg in required), node.args.kwarg is not None)


_CALLABLES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _refuse_nested(path: Path, name: str) -> None:
    """Explain why a function that the file defines inside a class, or two functions deep, cannot be used."""
    for outer in (node for _, node in _definitions(parse(path).body) if isinstance(node, _CALLABLES)):
        for inner in ast.walk(outer):
            if isinstance(inner, _CALLABLES) and inner.name == name:
                message = f"`{name}` is defined inside `{outer.name}`, so it cannot be imported."
                fix = "Move it to the top level of the file, and give it the values that it needs through `args`."
                raise RuleViolation(FUNCTION_EXISTS.fail(message, fix=fix, file=display_path(path), line=inner.lineno))


def definition_of(path: Path, name: str) -> ast.AST | None:
    """The last statement at the top level of the file that binds `name`, or else its nested definition."""
    if node := dict(_definitions(parse(path).body)).get(name):
        return node
    return nested.node if (nested := find_nested(parse(path), name, path)) else None


def parse(path: Path) -> ast.Module:
    try:
        return _parsed(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        message = f"Not valid Python: {getattr(error, 'msg', error)}."
        line = getattr(error, "lineno", None)
        raise RuleViolation(
            FUNCTION_EXISTS.fail(message, fix="Correct the file.", file=display_path(path), line=line)
        ) from None


@functools.lru_cache(maxsize=32)
def _parsed(source: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _definitions(body: Sequence[ast.AST]) -> Iterator[tuple[str, ast.AST]]:
    for node in body:
        if isinstance(node, _CALLABLES):
            yield node.name, node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((alias.asname or alias.name, node) for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
            yield from ((name.id, node) for name in stored)
        elif isinstance(node, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            yield from _definitions(list(ast.iter_child_nodes(node)))
