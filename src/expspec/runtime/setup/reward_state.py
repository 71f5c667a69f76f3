"""Copying an instance of a reward class for held-out scoring, without loading its models a second time."""

import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

_SHARED = {"Pipeline", "PreTrainedTokenizerBase"}
"""Classes of transformers, by name, because importing its pipelines would slow every job's start."""
_MAX_DEPTH = 4


def with_own_state(reward: Any) -> Any | None:
    """A copy that shares the reward's models and tokenizers, and nothing else, so that it cannot affect training.

    None if there can be no such copy: the reward holds a connection, a lock or a closure, or is a model itself.
    """
    parts = list(_parts(reward, _MAX_DEPTH))
    if _is_shared(reward) or any(inspect.isfunction(part) and part.__closure__ for part in parts):
        return None
    if any(hasattr(part, "cache_info") or inspect.isbuiltin(part) for part in parts):  # `deepcopy` would share them
        return None
    try:
        return copy.deepcopy(reward, {id(part): part for part in parts if _is_shared(part)})
    except Exception:  # any class can refuse, with any exception
        return None


def _is_shared(value: Any) -> bool:
    bases = (base for base in type(value).__mro__ if base.__module__.startswith("transformers."))
    return isinstance(value, torch.nn.Module) or any(base.__name__ in _SHARED for base in bases)


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """An object, and what its attributes and containers hold."""
    yield value
    if not depth or _is_shared(value) or isinstance(value, type) or inspect.ismodule(value):
        return
    if isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, list | tuple):
        inner = list(value)
    else:
        inner = list((value if isinstance(value, dict) else getattr(value, "__dict__", {})).values())
    for part in inner:
        yield from _parts(part, depth - 1)
