"""Guessing what an unknown key was meant to be."""

import re
from collections.abc import Iterable

from expspec.core.text import closest, join_words
from expspec.spec import trl_keys
from expspec.spec.base import Section, marker
from expspec.spec.fields import declared
from expspec.spec.model import METHOD_SECTIONS, Spec
from expspec.spec.tree import Node

# What other tools call a field.
_OTHER_NAMES = {
    "lr": "learning_rate",
    **dict.fromkeys(("max_samples", "max_rows", "num_rows", "num_samples", "select", "take"), "limit"),
}


def suggestion(root: Node, key: str, parent: str, top: type[Section]) -> tuple[str | None, str]:
    """The field that an unknown key in the section `parent` probably means, if there is one, and the fix to show."""
    method = str(node.value).lower() if (node := root.child("method")) else None
    siblings = {name.rpartition(".")[2]: name for name in declared(top) if name.rpartition(".")[0] == parent}
    elsewhere = [name for name in declared(top) if _could_be_meant(name, key, root, method, is_nested=bool(parent))]
    ours = field_for(key, method) if top is Spec else None
    is_function = "function" in siblings and "args" in siblings
    if is_function and ours not in siblings.values():
        ours = None
    meant, fix = None, f"The keys here are {join_words(siblings, 'and', most=30)}."
    if ours and ours.rpartition(".")[2] != key:
        meant, fix = ours, f"That is TRL's name for `{ours}`; use that."
    elif match := _same_name(key, siblings):
        meant, fix = siblings[match], f"Did you mean `{match}`?"
    elif is_function and not _misspelt(key, siblings):
        fix = f"To pass it to the function, write `args: {{{key}: …}}`. {fix}"
    elif not is_function and (ours or len(elsewhere) == 1):
        meant = ours or elsewhere[0]
        fix = f"It belongs at `{meant}`."
    elif top is Spec and key in trl_keys.RESERVED | trl_keys.REMOVED:
        fix = (trl_keys.RESERVED | trl_keys.REMOVED)[key]
    elif top is Spec and any(
        key in trl_keys.table()[name] for name in METHOD_SECTIONS if name not in other_methods(method)
    ):
        fix = "That is a TRL argument; move it under `trl:`."
    elif match := _misspelt(key, siblings):
        meant, fix = siblings[match], f"Did you mean `{match}`?"
    return meant, fix


def _could_be_meant(name: str, key: str, root: Node, method: str | None, *, is_nested: bool) -> bool:
    """Whether a key may be the field `name` in the wrong place. It is not a top-level field that is set already."""
    if name.rpartition(".")[2] != key or name.split(".")[0] in other_methods(method):
        return False
    return not (is_nested and root.child(name))


def _same_name(key: str, names: Iterable[str]) -> str | None:
    """The name that `key` is, apart from case and punctuation, or that other tools write as `key`."""
    letters = re.sub(r"[\W_]", "", _OTHER_NAMES.get(key, key).lower())
    return next((name for name in names if name.replace("_", "") == letters), None)


def _misspelt(key: str, names: Iterable[str]) -> str | None:
    """The name of which `key` is a typo or a variant. A different word, such as `filter` for `file`, is neither."""
    from difflib import SequenceMatcher

    words = set(re.split(r"[\W_]+", key.lower()))

    def is_near(name: str) -> bool:
        own = set(name.split("_"))
        is_typo = abs(len(name) - len(key)) <= max(1, len(name) // 5)
        return words < own or own < words or (is_typo and SequenceMatcher(None, key.lower(), name).ratio() >= 0.75)

    return closest(key, filter(is_near, names))


def field_for(trl_name: str, method: str | None = None) -> str | None:
    """The spec field that corresponds to one of TRL's arguments."""
    others = other_methods(method)
    for path, (_, info) in declared().items():
        if trl_name in (marker(info, "trl") or ()) and path.split(".")[0] not in others:
            return path
    return None


def other_methods(method: str | None) -> list[str]:
    return [name for name in METHOD_SECTIONS if name != method] if method in METHOD_SECTIONS else []
