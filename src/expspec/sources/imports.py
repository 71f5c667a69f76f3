"""Static analysis of a Python file's dependencies: local modules, installed packages and data files."""

import ast
import os
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from importlib.machinery import PathFinder
from pathlib import Path

from expspec.core.secrets import holds_secret
from expspec.sources.python import parse

STACK_MODULES = frozenset({"accelerate", "datasets", "expspec", "peft", "torch", "transformers", "trl"})
_MAX_DATA_FILE_BYTES = 1 << 20
_PRIVATE_NAME = re.compile(r"(^|[\W_])(keys?|tokens?|secrets?|credentials?|passwords?|auth|env|pem|log)($|[\W_])", re.I)


class Need(IntEnum):
    """When an import runs: guarded by `try`, inside a function or branch, or always."""

    OPTIONAL = 0
    WHEN_REACHED = 1
    ALWAYS = 2


@dataclass
class Imports:
    """A file's dependencies. `files` starts with the file itself, and `roots` are where absolute imports resolve.

    `looked_up` has every path that was searched for a module, and `external` the names that no local file provides.
    """

    files: list[Path]
    roots: list[Path]
    looked_up: set[Path] = field(default_factory=set)
    external: dict[str, Need] = field(default_factory=dict)


def follow(
    file: Path,
    roots: Sequence[Path],
    top: Path,
    further: Sequence[Path] = (),
    is_local: Callable[[Path, str], bool] = lambda root, name: True,
) -> Imports:
    """Find a file's direct and indirect imports among the modules under `top`.

    A name is searched in all of `roots`, and then in the first of `further` that has it and that `is_local` accepts.
    """
    found = Imports([file], list(dict.fromkeys(roots)))
    certainty, waiting = {file: Need.ALWAYS}, [file]

    def add(modules: Sequence[Path], need: Need) -> bool:
        found.looked_up.update(module for module in modules if module.is_relative_to(top))
        present = [module for module in modules if module.is_relative_to(top) and module.is_file()]
        for module in present:
            if module not in certainty or certainty[module] < need:
                certainty[module] = need
                waiting.append(module)
        return bool(present)

    def add_package(root: Path, need: Need) -> None:
        """Add `root` and each `__init__.py` above the file, since importing it through its package runs those."""
        found.roots += [] if root in found.roots else [root]
        add([folder / "__init__.py" for folder in file.parents if root in folder.parents], need)

    while waiting:
        importer = waiting.pop()
        for level, name, own in _statements(parse(importer), Need.ALWAYS):
            need, first = min(own, certainty[importer]), name.partition(".")[0]
            if level:
                folder = importer.parents[min(level, len(importer.parents)) - 1]
                is_module = add(_module_paths(folder, name), need)
                needs_package = not is_module or not folder.is_relative_to(file.parent)
                if needs_package and (root := package_root(file)) in further and folder.is_relative_to(root):
                    add_package(root, need)
                continue
            is_found = any([add(_module_paths(root, name), need) for root in roots])  # noqa: C419
            for root in (*roots, *further) if first not in sys.stdlib_module_names else ():
                is_own = file.parent.is_relative_to(root / first)
                if root in roots or (is_found and not is_own) or not is_local(root, first):
                    continue
                if add(_module_paths(root, name), need):
                    is_found = True
                    found.roots += [] if root in found.roots else [root]
                    if is_own:
                        add_package(root, need)
            if not is_found and first not in sys.stdlib_module_names:
                found.external[name] = max(need, found.external.get(name, need))
    found.files += sorted(certainty.keys() - {file})
    if any(re.search(rb"\bsys\.path\b|\baddsitedir\b", module.read_bytes()) for module in found.files):
        found.external = dict.fromkeys(found.external, Need.OPTIONAL)  # it changes its own import path
    return found


def restricted(found: Imports, executed: ast.Module) -> Imports:
    """Drop the packages that are imported only by the statements of the first file that are not `executed`."""
    trees = (executed, *map(parse, found.files[1:]))
    imported = {name for tree in trees for _, name, _ in _statements(tree, Need.ALWAYS)}
    return replace(found, external={name: need for name, need in found.external.items() if name in imported})


def package_root(file: Path) -> Path:
    """The folder that holds the file's outermost package; its own folder if it is in none."""
    return next((folder for folder in file.parents if not (folder / "__init__.py").is_file()), file.parent)


def is_installed(name: str) -> bool:
    """Whether this Python has a package of that name in its site-packages."""
    folders = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), *site.getsitepackages()]
    return PathFinder.find_spec(name, [*folders, site.getusersitepackages()]) is not None


def neighbours(module: Path, *, present: bool = True) -> set[Path]:
    """The small files that a module opens relative to `__file__`, except any that may contain a credential.

    With `present=False`, every candidate path, whether or not it exists.
    """
    source = module.read_bytes()
    if b"__file__" not in source:
        return set()
    climbs = re.search(rb"parent\.parent|parents\[|dirname\(.*dirname\(", source)
    paths = {
        Path(os.path.normpath(folder / name))
        for name in _path_literals(parse(module))
        for folder in module.parents[: 3 if climbs else 1]
    }
    return {path for path in paths if (_may_be_bundled(path) if present else path.suffix)}


def _may_be_bundled(path: Path) -> bool:
    if not os.path.isfile(path) or path.suffix == ".py" or path.name.startswith(".") or _PRIVATE_NAME.search(path.name):
        return False
    small = path.stat().st_size <= _MAX_DATA_FILE_BYTES
    return small and not holds_secret(path.read_text(errors="replace"), prose=True)


def _path_literals(tree: ast.AST) -> Iterator[str]:
    """Each string, and each run of strings that is joined by `/` or in one call."""
    for node in ast.walk(tree):
        parts = node.args if isinstance(node, ast.Call) else list(_division_operands(node))
        texts = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
        name = "/".join(texts).lstrip("/") if len(texts) > 1 or isinstance(node, ast.Constant) else ""
        if 0 < len(name) < 200 and name.isprintable():
            yield name


def _division_operands(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        yield from (*_division_operands(node.left), node.right)
    else:
        yield node


def _module_paths(folder: Path, name: str) -> list[Path]:
    parts = [part for part in name.split(".") if part and part != "*"]
    stems = (folder.joinpath(*parts[:length]) for length in range(1, len(parts) + 1))
    return [place for stem in stems for place in (stem.with_suffix(".py"), stem / "__init__.py")]


def _statements(node: ast.AST, need: Need) -> Iterator[tuple[int, str, Need]]:
    """Each import's leading dots and dotted name."""
    if isinstance(node, ast.Import):
        yield from ((0, alias.name, need) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip("."), need) for alias in node.names)
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _statements(child, min(need, _need_inside(node, child)))


def _need_inside(node: ast.AST, child: ast.AST) -> Need:
    if isinstance(node, ast.Try) and node.handlers:
        return Need.OPTIONAL
    if isinstance(node, ast.With) and "suppress" in ast.unparse(node.items[0]):
        return Need.OPTIONAL
    if isinstance(node, ast.If):
        is_guarded = child in node.body and re.search(r"TYPE_CHECKING|__main__|_available", ast.unparse(node.test))
        return Need.OPTIONAL if is_guarded else Need.WHEN_REACHED
    return Need.WHEN_REACHED if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else Need.ALWAYS
