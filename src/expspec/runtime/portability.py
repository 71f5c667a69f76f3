"""Deciding whether an error that the user's code gave on a login node would also happen in the job."""

import ast
import os
import re
import sys
from pathlib import Path

from expspec.plan.allocation import has_own_python
from expspec.plan.requirements import missing_modules
from expspec.sources.imports import Need
from expspec.sources.inputs import Inputs
from expspec.sources.python import parse
from expspec.spec.loader import Contract

_CHOOSE_PACKAGES = ("PYTHONPATH", "EXPSPEC_PYTHON", "LD_LIBRARY_PATH")
_IMPORTS = ("ModuleNotFoundError", "ImportError")
_MISUSE = ("TypeError", "AttributeError", "KeyError")
_BAD_VALUES = ("ValueError", "IndexError", "ZeroDivisionError")
_ASKS_THE_MACHINE = re.compile(r"environ\b|getenv|dotenv|\bcuda\b|\bwhich\(|exists\(|is_?(file|dir)\(|glob\(|sys\.path")
_OF_A_DRIVER = re.compile(r"cuda|nvidia|nccl|\.so\b", re.I)


def is_portable(error: str, contract: Contract, inputs: Inputs, field: str, *, on_a_row: bool = False) -> bool:
    """`error` is an exception's type and message, from the function at `field`. When in doubt, the answer is no."""
    target, kind = contract.spec.target, error.partition(":")[0]
    if (facts := inputs.functions.get(field)) is None or _OF_A_DRIVER.search(error):
        return False
    has_other_packages = has_own_python(contract.spec) or not target.env.keys().isdisjoint(_CHOOSE_PACKAGES)
    packages = {name.partition(".")[0] for name in facts.found.external} - sys.stdlib_module_names
    asks_the_machine = any(_ASKS_THE_MACHINE.search(file.read_text(errors="replace")) for file in facts.files)
    if kind in _IMPORTS:
        is_needed = any(
            f"'{name}" in error for name, (_, need) in missing_modules(inputs).items() if need == Need.ALWAYS
        )
        return not has_other_packages and (is_needed or not asks_the_machine)
    if kind == "NameError":  # a name may be defined only where a package, a file or a GPU is found
        name = re.search(r"'(\w+)'", error)
        return name is not None and not any(_may_define(file, name[1]) for file in facts.files)
    lacks_secrets = not all(os.environ.get(name) for name in target.secrets)
    if asks_the_machine or (packages and (has_other_packages or lacks_secrets)):
        return False
    return kind in (*_MISUSE, *_BAD_VALUES) if on_a_row else kind in _MISUSE and "NoneType" not in error


def _may_define(file: Path, name: str) -> bool:
    for node in ast.walk(parse(file)) if file.suffix == ".py" else ():
        if isinstance(node, ast.alias) and (node.asname or node.name.partition(".")[0]) in (name, "*"):
            return True
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
            return True
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and node.name == name:
            return True
    return False
