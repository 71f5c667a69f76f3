"""Importing every module of a package."""

import importlib
import pkgutil
from collections.abc import Collection
from types import ModuleType


def modules_of(package: str, *, skip: Collection[str] = ()) -> list[ModuleType]:
    """The package's modules and those of its subpackages in order of name, without the ones named in `skip`."""
    modules = []
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if found.name not in (*skip, "__main__"):
            modules.append(importlib.import_module(f"{package}.{found.name}"))
            if found.ispkg:
                modules += modules_of(f"{package}.{found.name}", skip=skip)
    return modules
