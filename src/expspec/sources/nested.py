"""Finding the functions of a script that have no global name: lambdas, and those defined inside another function."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path, join_words
from expspec.sources.rules import FUNCTION_EXISTS
from expspec.sources.statements import DEFINITIONS, executed_by, free_names, statements_of

_LAMBDA = re.compile(r"lambda_\d+")


@dataclass(frozen=True)
class Nested:
    """`node` is part of `statement`, which is in the body of `outer`, or at the top level if that is None."""

    node: ast.AST
    statement: ast.stmt
    outer: ast.FunctionDef | None


def find_nested(tree: ast.Module, symbol: str, file: Path | str) -> Nested | None:
    """The definition of this name inside a top-level function, or for `lambda_57`, the lambda on line 57."""
    everything = list(_all_nested(tree))
    found = [each for name, each in everything if name == symbol]
    place = {"file": display_path(file)}
    if len(found) > 1:
        lines = join_words(sorted({each.statement.lineno for each in found}), "and")
        message = f"`{symbol}` could be any of {len(found)} functions; see line {lines}."
        raise RuleViolation(FUNCTION_EXISTS.fail(message, fix="Give the one that you mean a name of its own.", **place))
    if not found and _LAMBDA.fullmatch(symbol):
        names = join_words(dict.fromkeys(f"`{name}`" for name, _ in everything if _LAMBDA.fullmatch(name)), "and")
        message = f"No lambda starts on line {symbol.partition('_')[2]} of {display_path(file)}."
        raise RuleViolation(FUNCTION_EXISTS.fail(message, fix=f"The file has {names or 'no lambda'}."))
    if found and isinstance(node := found[0].node, ast.Lambda):
        parts = (each for each in ast.walk(found[0].statement) if isinstance(each, ast.Name))
        if shared := free_names(node) & {each.id for each in parts if isinstance(each.ctx, ast.Store)}:
            message = f"`{symbol}` uses `{min(shared)}`, which is set by the statement that it is part of."
            fix = "Write it as a function, and give it that value in `args`."
            raise RuleViolation(FUNCTION_EXISTS.fail(message, fix=fix, file=display_path(file), line=node.lineno))
    return found[0] if found else None


def _all_nested(tree: ast.Module) -> Iterator[tuple[str, Nested]]:
    for top in (each.node for each in statements_of(tree)):
        outer = top if isinstance(top, ast.FunctionDef) else None
        for statement in outer.body if outer else [top]:
            for node in executed_by(statement):
                if isinstance(node, ast.Lambda):
                    yield f"lambda_{node.lineno}", Nested(node, statement, outer)
                elif outer and isinstance(node, DEFINITIONS):
                    yield node.name, Nested(node, statement, outer)
