"""Importing the functions that a spec pins."""

import hashlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

from expspec.runtime.job import Job
from expspec.spec.pins import Function


def load_function(job: Job, field: str) -> Any:
    """The function or class at this field of the spec, from the copy that was checked."""
    function = job.plan.contract.pinned[field]
    assert isinstance(function, Function)
    return getattr(load_module(job.path(field), Path(job.inputs["tops"][field])), function.symbol)


def load_module(file: Path, top: Path) -> types.ModuleType:
    """Import a file once, under a name that cannot clash. It finds its neighbours by absolute or relative import."""
    package = "expspec_code_" + hashlib.sha256(bytes(top)).hexdigest()[:8]
    folder = top
    _declare_package(package, folder)
    for part in file.parent.relative_to(top).parts:
        package, folder = f"{package}.{part.replace('.', '_')}", folder / part
        _declare_package(package, folder)
    name = f"{package}.{file.stem.replace('.', '_')}"
    if name not in sys.modules:
        sys.path[:0] = [str(root) for root in (file.parent, top) if str(root) not in sys.path]
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _declare_package(name: str, folder: Path) -> None:
    if name not in sys.modules:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
