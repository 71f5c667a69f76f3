"""Giving a script's functions the pinned model's tokenizer, where the script loads that of the model that it trains."""

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from expspec.sources.statements import Statement, executed_by, local_names, statement_at

LOAD_TOKENIZER = "__load_model_tokenizer__"
"""The global through which the job provides it."""


def model_tokenizers(body: Sequence[ast.stmt]) -> set[str]:
    """The variables of this scope that the trainer gets as its tokenizer, or that are loaded from its `model`."""
    names, models = set[str](), set[str]()
    for call, hidden in _trainer_calls(body):
        given = {"model": call.args[0] if call.args else None} | {each.arg: each.value for each in call.keywords}
        tokenizer = given.get("processing_class") or given.get("tokenizer")
        if isinstance(tokenizer, ast.Name) and tokenizer.id not in hidden:
            names.add(tokenizer.id)
        if (model := given["model"]) and ast.unparse(model) not in hidden:
            models.add(ast.dump(model))
    for node in (node for statement in body for node in executed_by(statement)):
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(method, [source, *_])):
                is_tokenizer = ast.unparse(method).endswith("Tokenizer.from_pretrained")
                options = [source.body, source.orelse] if isinstance(source, ast.IfExp) else [source]
                names |= {name} if is_tokenizer and models.intersection(map(ast.dump, options)) else set()
    return names


def with_model_tokenizer(statements: Sequence[Statement], names: Collection[str]) -> list[Statement]:
    """The statements, with the job's tokenizer in place of the one that they load.

    What the script then sets on it or adds to it is kept. Its other calls, such as a notebook's trials, change nothing.
    """
    result = list(statements)
    for name in sorted(names):
        for index, each in enumerate(result):
            if isinstance(each.node, ast.Expr) and not ast.unparse(each.node).startswith(f"{name}.add_"):
                result[index] = replace(each, changes=each.changes - {name}, passes=each.passes - {name})
        if loading := [index for index, each in enumerate(result) if name in each.binds - each.reads]:
            old = result[loading[-1]]
            new = statement_at(old.node, f"{name} = {LOAD_TOKENIZER}()")
            result[loading[-1] : loading[-1] + 1] = [replace(old, binds=old.binds - {name}), new]
    return result


def _trainer_calls(body: Sequence[ast.stmt]) -> Iterator[tuple[ast.Call, set[str]]]:
    """Each call that builds a trainer, with the names that are local to the function that it is in."""
    for statement in body:
        inside = statement.body if isinstance(statement, ast.FunctionDef) else [statement]
        for node in (node for each in inside for node in executed_by(each)):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Trainer"):
                yield node, local_names(statement) if isinstance(statement, ast.FunctionDef) else set()
