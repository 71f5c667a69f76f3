"""Taking functions from a training script, without running the training. This is `definitions_only`."""

import ast
import builtins
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path
from expspec.sources.nested import Nested, find_nested
from expspec.sources.rules import FUNCTION_EXISTS
from expspec.sources.script_tokenizer import LOAD_TOKENIZER, model_tokenizers, with_model_tokenizer
from expspec.sources.statements import DEFINITIONS, Statement, root_of, statement_at, statements_of

_PARSERS = ("parse_args", "parse_known_args", "parse_args_and_config", "parse_args_into_dataclasses")
_BUILTINS = frozenset(vars(builtins))
_GIVE_ARGS = "Make the value a parameter of the function, and give it in `args`."
_USE_OPTION = "Add `definitions_only: true` to the function, so that only what it needs is run."


def require_importable(tree: ast.Module, symbol: str, file: Path) -> None:
    """Raise RuleViolation if importing the file would start a training, or would not define `symbol`."""
    statements = _statements(tree)
    place = {"fix": _USE_OPTION, "file": display_path(file)}
    binding = [each for each in statements if symbol in each.binds]
    if binding and all(each.is_guarded for each in binding) and not any("*" in each.binds for each in statements):
        message = f'`{symbol}` is defined under `if __name__ == "__main__"`, so importing the file does not define it.'
        raise RuleViolation(FUNCTION_EXISTS.fail(message, line=binding[0].node.lineno, **place))
    always = [each for each in statements if not each.is_guarded and not isinstance(each.node, ast.If | ast.Try)]
    if any(map(_builds_trainer, always)) and (training := next(filter(_trains, always), None)):
        message = f"Importing {file.name} would run its own training."
        raise RuleViolation(FUNCTION_EXISTS.fail(message, line=training.node.lineno, **place))


def definitions_for(tree: ast.Module, symbols: Collection[str], file: Path | str) -> ast.Module:
    """The statements that give these names the values that they have when the script starts to train.

    A name may also be that of a lambda, or of a definition inside a function. Raises RuleViolation if one of them
    depends on the script's command line, on its trainer, or on a parameter of the function around it.
    """
    statements = _statements(tree)
    bound = set[str]().union(*(each.binds for each in statements))
    nested = {symbol: found for symbol in sorted({*symbols} - bound) if (found := find_nested(tree, symbol, file))}
    body = _with_named_lambdas([each.node for each in statements], nested)
    for outer in dict.fromkeys(found.outer for found in nested.values() if found.outer):
        inside = {symbol: found for symbol, found in nested.items() if found.outer is outer}
        position = _next_training(statements_of(ast.Module(body, [])), body.index(outer))
        body[position:position] = _taken_from(outer, inside, file)
    statements = statements_of(ast.Module(body, [])) if nested else statements
    return ast.Module([each.node for each in _selected(statements, symbols, file)], [])


def _with_named_lambdas(body: Sequence[ast.stmt], nested: Mapping[str, Nested]) -> list[ast.stmt]:
    """The body, with each of its wanted lambdas assigned to its name before the statement that it is part of."""
    named = list(body)
    for symbol, found in nested.items():
        if isinstance(found.node, ast.Lambda) and found.statement in body:
            assignment = statement_at(found.node, f"{symbol} = None").node
            assert isinstance(assignment, ast.Assign)
            assignment.value = found.node
            named.insert(named.index(found.statement), assignment)
    return named


def _taken_from(outer: ast.FunctionDef, nested: Mapping[str, Nested], file: Path | str) -> list[ast.stmt]:
    """A function with only those statements of `outer` that the nested ones need, and a call that makes them global."""
    parameters = {each.arg for each in ast.walk(outer.args) if isinstance(each, ast.arg)}
    statements = statements_of(ast.Module(_with_named_lambdas(outer.body, nested), []))
    if "tokenizer" in parameters:
        statements.insert(0, statement_at(outer, f"tokenizer = {LOAD_TOKENIZER}()"))
    for symbol in nested:
        read = set[str]().union(*(each.reads for each in _selected(statements, [symbol], file)))
        if unknown := read & parameters - {"tokenizer"}:
            message = f"`{symbol}` depends on `{min(unknown)}`, which is a parameter of `{outer.name}`."
            raise RuleViolation(
                FUNCTION_EXISTS.fail(message, fix=_GIVE_ARGS, file=display_path(file), line=outer.lineno)
            )
    names = ", ".join(nested)
    function = statement_at(outer, f"def _inside_{outer.name}(): return {names}").node
    assert isinstance(function, ast.FunctionDef)
    function.body[:0] = [each.node for each in _selected(statements, nested, file)]
    return [function, statement_at(outer, f"{names} = {function.name}()").node]


def _selected(statements: Sequence[Statement], symbols: Collection[str], file: Path | str) -> list[Statement]:
    """The statements of one scope that these names need."""
    firsts = (next((index for index, each in enumerate(statements) if name in each.binds), 0) for name in symbols)
    end = _next_training(statements, max(firsts, default=0))  # a script may train twice, with SFT and then with GRPO
    end = end if end < len(statements) else _next_training(statements, 0)
    # What follows the training saves and uploads. Only names that are first defined there are taken from it.
    earlier = set().union(*(each.binds for each in statements[:end]))
    later = [each for each in statements[end:] if isinstance(each.node, (*DEFINITIONS, ast.Import, ast.ImportFrom))]
    usable = [*statements[: end + 1], *(each for each in later if not each.binds & earlier)]
    usable = with_model_tokenizer(usable, model_tokenizers([each.node for each in statements]))
    kept = {each for each in usable if _is_always_kept(each)}
    for symbol in sorted(symbols):
        needed = _needed(usable, {symbol})
        if problem := next((each for each in usable if each in needed and _obstacle(each)), None):
            name = f" `{min(problem.binds)}`, and so on" if problem.binds else ""
            message = f"`{symbol}` depends on{name} this line, which {_obstacle(problem)}."
            line = problem.node.lineno
            raise RuleViolation(FUNCTION_EXISTS.fail(message, fix=_GIVE_ARGS, file=display_path(file), line=line))
        if not any(symbol in each.binds or "*" in each.binds for each in usable):
            message = f"{display_path(file)} defines `{symbol}` only after its training."
            raise RuleViolation(FUNCTION_EXISTS.fail(message, fix="Define it before the trainer."))
        kept |= needed
    kept |= _module_settings(usable, kept)
    return [each for each in usable if each in kept]


def _next_training(statements: Sequence[Statement], start: int) -> int:
    """The index of the first statement from `start` on that runs a trainer, or the number of statements."""
    trainer = next((index for index, each in enumerate(statements) if _builds_trainer(each)), len(statements))
    following = range(max(start, trainer), len(statements))
    return next((index for index in following if _trains(statements[index])), len(statements))


@functools.lru_cache(maxsize=32)
def _statements(tree: ast.Module) -> list[Statement]:
    return statements_of(tree)


def _needed(statements: Sequence[Statement], names: set[str]) -> set[Statement]:
    """The statements that bind or change these names, and in turn the names that those read."""
    imported = _imported(statements)
    mutable = set[str]().union(*(each.binds for each in statements if not _binds_constant(each.node))) - imported

    def affects(statement: Statement) -> bool:
        is_for_trainer = any("trainer" in name.lower() for name in statement.changes) or _builds_trainer(statement)
        passed = set() if is_for_trainer else statement.passes & mutable
        return bool((statement.binds | statement.changes - imported | passed) & names)

    needed: set[Statement] = set()
    while fresh := [each for each in statements if each not in needed and affects(each)]:
        needed.update(fresh)
        names = names.union(*(each.reads for each in fresh))
    return needed


def _binds_constant(node: ast.stmt) -> bool:
    """Whether it binds a function, a class, a number or a text, which a call that is given it does not change."""
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, DEFINITIONS)


def _module_settings(statements: Sequence[Statement], kept: set[Statement]) -> set[Statement]:
    """The statements that set up the modules in use, such as `random.seed(0)`, unless they need the command line."""
    modules = _imported(statements) & set().union({"os", "sys", "Path", "pathlib"}, *(each.reads for each in kept))
    settings: set[Statement] = set()
    for statement in statements:
        node = statement.node
        targets = {root_of(node.value)} if isinstance(node, ast.Expr) else statement.changes
        if targets & modules and not statement.binds and "exit" not in map(_called, statement.calls):
            needed = _needed(statements, set(statement.reads)) | {statement}
            is_cheap = all(each in kept or not each.calls for each in needed - {statement})
            is_cheap &= all(root_of(call) in modules or root_of(call) in _BUILTINS for call in statement.calls)
            settings |= needed if is_cheap and not any(map(_obstacle, needed)) else set()
    return settings


def _imported(statements: Sequence[Statement]) -> set[str]:
    return set().union(*(each.binds for each in statements if isinstance(each.node, ast.Import | ast.ImportFrom)))


def _is_always_kept(statement: Statement) -> bool:
    """An import of `*` may bind any name, and one from `__future__` changes how the file is compiled."""
    node = statement.node
    return isinstance(node, ast.ImportFrom) and (node.module == "__future__" or "*" in statement.binds)


def _obstacle(statement: Statement) -> str | None:
    """Why a statement cannot run inside a job."""
    if _builds_trainer(statement):
        return "builds the script's own trainer"
    parses = any(_called(call) in _PARSERS and not call.args for call in statement.calls)
    is_run = not isinstance(statement.node, DEFINITIONS)
    if parses or (is_run and "sys" in statement.reads and "sys.argv" in ast.unparse(statement.node)):
        return "reads the script's command line"
    return None


def _builds_trainer(statement: Statement) -> bool:
    return any(_called(call).endswith("Trainer") for call in statement.calls)


def _trains(statement: Statement) -> bool:
    """Whether it calls `trainer.train()`, which is not to be confused with a torch module's `model.train()`."""
    calls = (
        call.func for call in statement.calls if isinstance(call.func, ast.Attribute) and call.func.attr == "train"
    )
    return any("model" not in ast.unparse(method.value).partition("(")[0].lower() for method in calls)


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")
