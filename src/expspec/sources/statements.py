"""What each top-level statement of a Python file reads, binds and changes, without running it."""

import ast
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ONLY_REPORT = frozenset({"print", "pprint", "display", "logger", "logging", "log", "warnings"})


@dataclass(eq=False)
class Statement:
    """A top-level statement. `is_guarded` if it is under `if __name__ == "__main__"`.

    `reads` are the global names that it uses, now or when a function that it defines is called. `binds` are the names
    that it assigns. `changes` are those whose values it may modify in place, `passes` those that it gives to a
    call whose result it does not use, and `calls` the calls that it makes.
    """

    node: ast.stmt
    is_guarded: bool
    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    passes: set[str] = field(default_factory=set)
    calls: list[ast.Call] = field(default_factory=list)


def statements_of(tree: ast.Module) -> list[Statement]:
    """The statements that run when the file is run as a script, with an import for each imported name.

    A statement that calls one of the file's functions also has that function's calls, and its changes to globals.
    """
    statements = []
    for node, is_guarded in _flattened(tree.body, False):
        executed = list(executed_by(node))
        calls = [each for each in executed if isinstance(each, ast.Call)]
        names = (free_names(node), _bound(executed), _changed(executed), _passed(executed))
        statements.append(Statement(node, is_guarded, *names, calls))
    functions = {each.node.name: each.node for each in statements if isinstance(each.node, ast.FunctionDef)}
    for statement in statements:
        decorators = getattr(statement.node, "decorator_list", ())
        pending = [*(root_of(call.func) for call in statement.calls), *map(root_of, decorators)]
        seen = set()
        while pending:
            if (name := pending.pop()) in functions and name not in seen:
                seen.add(name)
                executed = [each for node in functions[name].body for each in executed_by(node)]
                calls = [each for each in executed if isinstance(each, ast.Call)]
                statement.binds |= _declared_global(executed) & _bound(executed)
                statement.changes |= _changed(executed) - local_names(functions[name])
                statement.calls += calls
                pending += [root_of(call.func) for call in calls]
    return statements


def statement_at(place: ast.AST, source: str) -> Statement:
    """A new statement, which tracebacks and messages show at the line of `place`."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return statements_of(tree)[0]


def root_of(node: ast.AST) -> str | None:
    """The name that an expression such as `a.b[0].c()` starts with."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _flattened(body: Sequence[ast.stmt], is_guarded: bool) -> Iterator[tuple[ast.stmt, bool]]:
    for node in body:
        if isinstance(node, ast.If) and ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__"):
            yield from _flattened(node.body, True)
            yield from _flattened(node.orelse, is_guarded)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single = copy.copy(node)
                single.names = [alias]
                yield single, is_guarded
        else:
            yield node, is_guarded


def executed_by(node: ast.AST) -> Iterator[ast.AST]:
    """The node and all below it that runs in its scope: not the bodies of functions, classes and comprehensions."""
    yield node
    if isinstance(node, _COMPREHENSIONS):
        yield from (each for each in ast.walk(node) if isinstance(each, ast.Call))
        return
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, (*DEFINITIONS, ast.Lambda)):
        children = list(getattr(node, "decorator_list", ()))
    for child in children:
        yield from executed_by(child)


def _bound(nodes: Sequence[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        if isinstance(node, DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
            names.add(node.name)
    return names


def _changed(nodes: Sequence[ast.AST]) -> set[str]:
    """The name `a` in `a.b = …`, `a[b] = …` and `@a.b`, and in a call `a.b()` whose result is not used."""
    changed: list[ast.AST] = [call for call in _unused_calls(nodes) if isinstance(call.func, ast.Attribute)]
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changed.append(node)
        elif isinstance(node, DEFINITIONS):
            changed += [each for each in node.decorator_list if isinstance(getattr(each, "func", each), ast.Attribute)]
    return {name for name in map(root_of, changed) if name}


def _passed(nodes: Sequence[ast.AST]) -> set[str]:
    calls = _unused_calls(nodes)
    arguments = (each for call in calls for each in (*call.args, *(keyword.value for keyword in call.keywords)))
    return {each.id for each in arguments if isinstance(each, ast.Name)}


def _unused_calls(nodes: Sequence[ast.AST]) -> list[ast.Call]:
    """The calls that are made for their effect, except those that only print or log."""
    values = (node.value for node in nodes if isinstance(node, ast.Expr))
    return [value for value in values if isinstance(value, ast.Call) and root_of(value) not in _ONLY_REPORT]


def _declared_global(nodes: Sequence[ast.AST]) -> set[str]:
    return {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}


def local_names(node: ast.AST) -> set[str]:
    """The names that are local to a function or a comprehension."""
    if isinstance(node, _COMPREHENSIONS):
        return _bound([each for loop in node.generators for each in ast.walk(loop.target)])
    assert isinstance(node, _FUNCTIONS)
    body = [each for part in (node.body if isinstance(node.body, list) else [node.body]) for each in executed_by(part)]
    given = node.args
    parameters = (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)
    return ({each.arg for each in parameters if each} | _bound(body)) - _declared_global(body)


def free_names(node: ast.AST) -> set[str]:
    """The names that the node takes from the scope around it."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    if isinstance(node, _FUNCTIONS):
        body = node.body if isinstance(node.body, list) else [node.body]
        outside = [child for child in ast.iter_child_nodes(node) if child not in body]
        return set().union(*map(free_names, outside), set().union(*map(free_names, body)) - local_names(node))
    names = set[str]().union(*map(free_names, ast.iter_child_nodes(node)))
    if isinstance(node, _COMPREHENSIONS):
        return (names - local_names(node)) | free_names(node.generators[0].iter)
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    return names | set(node.names) if isinstance(node, ast.Global | ast.Nonlocal) else names
