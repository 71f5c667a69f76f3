"""The functions that `expspec` exports. Each does what the command of its name does, and returns a typed result.

Where the command would exit with 2, the function raises ExpspecError.
"""

import os
from pathlib import Path

from expspec.core.errors import SpecError
from expspec.core.findings import Report
from expspec.core.text import count, shown
from expspec.plan import validation
from expspec.spec import loader
from expspec.spec.loader import Contract

PathLike = str | os.PathLike[str]


def load(spec: PathLike, *, target: PathLike | None = None) -> Contract:
    """Read a spec and its parents. Raises SpecError, with every fault, where it is malformed."""
    return loader.load(Path(spec), target=None if target is None else Path(target))


def pin(spec: PathLike, *, update: bool = False) -> Report:
    """Fill in the spec's missing pins, in place."""
    from expspec.sources import pinning

    try:
        return pinning.pin(load(spec), update=update)
    except SpecError as error:
        return _malformed(spec, error)


def validate(spec: PathLike | Contract, *, offline: bool = False, target: PathLike | None = None) -> Report:
    """Apply every rule that can be decided before launch."""
    try:
        return validation.validate(_contract(spec, target), offline=offline)[1]
    except SpecError as error:
        return _malformed(spec, error)


def _contract(spec: PathLike | Contract, target: PathLike | None = None) -> Contract:
    if isinstance(spec, Contract):
        return spec if target is None else load(spec.path, target=target)
    return load(spec, target=target)


def _malformed(spec: PathLike | Contract, error: SpecError) -> Report:
    path = spec.path if isinstance(spec, Contract) else Path(spec)
    return Report(error.findings, f"{shown(path)} has {count(len(error.findings), 'error')}.")
