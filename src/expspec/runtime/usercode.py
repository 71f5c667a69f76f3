"""Importing the functions that a spec pins, only from the verified copies."""

import ast
import builtins
import hashlib
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from expspec.record.events import InputsFound
from expspec.runtime.file_reads import is_library
from expspec.runtime.pinned import PinnedInputs, changed_since_check
from expspec.sources.script_tokenizer import LOAD_TOKENIZER
from expspec.sources.scripts import definitions_for
from expspec.spec.data import RowFunction
from expspec.spec.loader import Contract
from expspec.spec.pins import Function


class PinnedCode:
    """An import hook for the experiment's code.

    `hashes` has the SHA-256 of each of its files, and `roots` the folders that each function's imports start from.
    A pinned module is taken from there whatever `sys.path` says, and compiled from the very bytes that were hashed.
    """

    def __init__(self, hashes: Mapping[str, str], roots: Mapping[str, Sequence[str]]) -> None:
        self.hashes, self.roots = hashes, roots
        self.symbols: dict[str, set[str]] = {}
        """For each file that is loaded with `definitions_only`, the names that are wanted from it."""
        self.load_tokenizer: Callable[[], Any] | None = None
        self._root_of: dict[str, Path] = {}
        self._names_for: dict[str, dict[str, Path]] = {}

    @classmethod
    def of(cls, contract: Contract, inputs: InputsFound, *, for_rows: bool = False) -> "PinnedCode":
        """The code of the trainer's process or, with `for_rows`, of the one that runs `filter` and `map`."""
        code = cls(inputs.code, inputs.roots)
        code.load_tokenizer = lambda: model_tokenizer(PinnedInputs(contract, inputs))
        # One module serves all of a script's functions, so that they share its globals as they do in the script.
        functions = [
            (inputs.paths[field], section)
            for field, section in contract.pinned.items()
            if isinstance(section, Function) and isinstance(section, RowFunction) == for_rows and field in inputs.paths
        ]
        for script in {file for file, section in functions if section.definitions_only}:
            code.symbols[script] = {section.symbol for file, section in functions if file == script}
        return code

    def load(self, field: str, file: Path, top: Path) -> types.ModuleType:
        """Import a function's file once: in its package if it imports from that, or else under a private name."""
        roots = [Path(root) for root in self.roots[field]]
        names = self._top_level_names(roots)
        package_root = next((root for root in roots if root != file.parent and self._is_package(root, file)), None)
        if package_root:
            names[file.relative_to(package_root).parts[0]] = package_root
        for name, root in names.items():
            self._root_of.setdefault(name, root)
        for source in self.hashes:
            if Path(source).is_relative_to(top) and (source not in self._names_for or Path(source).parent in roots):
                self._names_for[source] = names
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        sys.path[:0] = [str(root) for root in roots if str(root) not in sys.path]
        if package_root:
            name = ".".join(file.relative_to(package_root).with_suffix("").parts)
            return importlib.import_module(self._private_prefix(name, names) + name)
        name = f"{_private_package(file.parent)}.{file.stem.replace('.', '_')}"
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, file, loader=_CheckingLoader(name, str(file), self))
            assert spec is not None and spec.loader is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        first = name.partition(".")[0]
        if first not in self._root_of and not first.startswith(_PRIVATE):
            return None
        spec = PathFinder.find_spec(name, [str(self._root_of[name])] if path is None else path)
        if spec is not None and spec.origin and spec.origin in self.hashes:
            spec.loader = _CheckingLoader(name, spec.origin, self)
        if spec is not None and spec.submodule_search_locations is not None and first in self._root_of:
            own = self._root_of[first].joinpath(*name.split("."))
            elsewhere = (Path(entry, *name.split(".")) for entry in sys.path)
            # The unpinned rest of a partly pinned package is still found on PYTHONPATH, with a warning.
            folders = [own, *map(Path, spec.submodule_search_locations), *elsewhere]
            spec.submodule_search_locations = [str(folder) for folder in dict.fromkeys(folders) if folder.is_dir()]
        return spec

    def builtins_for(self, source: str) -> dict[str, Any] | None:
        """An `__import__` that finds a file's own local modules, where another folder has taken their names."""
        names = self._names_for.get(source, {})
        if not any(self._private_prefix(name, names) for name in names):
            return None

        def own_import(name: str, *scopes_and_names: Any, **keywords: Any) -> Any:
            given = dict(zip(("globals", "locals", "fromlist", "level"), scopes_and_names, strict=False)) | keywords
            prefix = "" if given.get("level") else self._private_prefix(name, names)
            module = builtins.__import__(prefix + name, **given)
            return sys.modules[prefix + name.partition(".")[0]] if prefix and not given.get("fromlist") else module

        return vars(builtins) | {"__import__": own_import}

    def _private_prefix(self, name: str, names: Mapping[str, Path]) -> str:
        """Empty unless the name is taken by other local code.

        An imported library keeps its name, as in plain Python.
        """
        first = name.partition(".")[0]
        if first not in names:
            return ""
        module, root = sys.modules.get(first), names[first]
        place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
        if module is not None and (place is None or is_library(place)):
            return ""
        is_taken = self._root_of[first] != root or (place is not None and not Path(place).is_relative_to(root))
        return f"{_private_package(root)}." if is_taken else ""

    def _top_level_names(self, roots: Sequence[Path]) -> dict[str, Path]:
        names: dict[str, Path] = {}
        for root in roots:
            for source in map(Path, self.hashes):
                if source.suffix == ".py" and source.is_relative_to(root):
                    first, *rest = source.relative_to(root).parts
                    is_namespace = bool(rest) and str(root / first / "__init__.py") not in self.hashes
                    if not (is_namespace and _is_installed(first)) and first != "__init__.py":
                        names.setdefault(first.removesuffix(".py"), root)
        return {name: root for name, root in names.items() if name not in sys.stdlib_module_names}

    def _is_package(self, root: Path, file: Path) -> bool:
        """Whether the file lies in a package below `root` that the pin covers."""
        parts = file.relative_to(root).with_suffix("").parts if file.is_relative_to(root) else ()
        return bool(parts) and all(map(str.isidentifier, parts)) and str(root / parts[0] / "__init__.py") in self.hashes


class _CheckingLoader(SourceFileLoader):
    """Loads a module from verified source. It never reads cached bytecode, which is not pinned."""

    def __init__(self, name: str, path: str, code: PinnedCode) -> None:
        super().__init__(name, path)
        self._code = code

    def get_code(self, fullname: str) -> types.CodeType:
        source = self.get_data(self.path)
        if hashlib.sha256(source).hexdigest() != self._code.hashes[self.path]:
            raise changed_since_check(self.path)
        if symbols := self._code.symbols.get(self.path):
            return compile(definitions_for(ast.parse(source), symbols, self.path), self.path, "exec", dont_inherit=True)
        return self.source_to_code(source, self.path)

    def exec_module(self, module: types.ModuleType) -> None:
        if own := self._code.builtins_for(self.path):
            vars(module)["__builtins__"] = own
        if self.path in self._code.symbols:
            vars(module)[LOAD_TOKENIZER] = self._code.load_tokenizer
        super().exec_module(module)


_PRIVATE = "expspec_code_"


def _private_package(folder: Path) -> str:
    """Create a package for a folder and for each folder above it, so that relative imports work."""
    parent = _private_package(folder.parent) + "." if folder != folder.parent else _PRIVATE
    name = parent + (folder.name.replace(".", "_") or "root")
    if name not in sys.modules:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [os.fspath(folder)]
    return name


def _is_installed(name: str) -> bool:
    """Whether a folder without `__init__.py` is shadowed by a real package of the same name."""
    spec = PathFinder.find_spec(name)
    return spec is not None and spec.origin is not None and is_library(spec.origin)


def model_tokenizer(pinned: PinnedInputs) -> Any:
    """The pinned model's tokenizer, with the spec's chat template. It is not the trainer's, so it may be changed."""
    from transformers import AutoTokenizer

    with pinned.loading_models():
        tokenizer = AutoTokenizer.from_pretrained(pinned.path("model"), trust_remote_code=False)
    if pinned.contract.spec.chat_template:
        tokenizer.chat_template = pinned.text("chat_template")
    return tokenizer


def pinned_function(code: PinnedCode, inputs: InputsFound, field: str, section: Function) -> Any:
    """The function or class at this field of the spec, imported from the verified copy."""
    return getattr(code.load(field, Path(inputs.paths[field]), Path(inputs.tops[field])), section.symbol)
