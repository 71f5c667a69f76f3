"""Importing every module of a package, so that adding a file is all it takes to add a rule or a check."""

import importlib
import pkgutil
from types import ModuleType


def modules_of(package: str) -> list[ModuleType]:
    """The package's modules and those of its subpackages, in order of name."""
    root = importlib.import_module(package)
    names = sorted(module.name for module in pkgutil.walk_packages(root.__path__, f"{package}."))
    return [importlib.import_module(name) for name in names if not name.endswith("__main__")]
