"""`--set PATH=VALUE`: changing fields of a spec for one command, without editing its files."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError, SpecError
from expspec.core.rules import Rule
from expspec.core.secrets import redact_text
from expspec.core.text import pluralize
from expspec.spec.merging import LOCATIONS, SELECTORS, merge
from expspec.spec.tree import Budget, Document, Node, Place, parse_document

OVERRIDE_APPLIES = Rule(
    "override-names-one-field",
    reason="`--set` changes one field. Its path is the keys that lead there, with an index for each list.",
    fix="Write it like `--set train.steps=100` or `--set grpo.rewards.0.weight=2`.",
)

Overrides = Mapping[str, Any] | Sequence[str]
"""Values by dotted path, or texts of the form PATH=VALUE in which the value is YAML."""

FLAG = Path("--set")
# These describe the content at a source's old location.
_OF_THE_CONTENT = ("revision", "sha256", "rows", "bytes", "imports", "config", "lineage", "origin", "licence")


def as_flags(overrides: Overrides) -> tuple[str, ...]:
    """Each override as PATH=VALUE."""
    if isinstance(overrides, Mapping):
        return tuple(f"{path}={json.dumps(v, default=_plain, ensure_ascii=False)}" for path, v in overrides.items())
    return (overrides,) if isinstance(overrides, str) else tuple(overrides)


def apply_flags(tree: Node, flags: Sequence[str], root: Path) -> Node:
    """Apply each PATH=VALUE in turn to a spec in the folder `root`. File paths start from the working directory."""
    for line, flag in enumerate(flags):
        keys, value = _parsed(flag, line, os.path.relpath(os.path.realpath(os.getcwd()), root))
        tree = assign(tree, keys, value)
    return tree


def is_from_flag(node: Node) -> bool:
    return (node.key or node.place).document.path is FLAG


def is_chosen_by_flag(source: Node) -> bool:
    """Whether a flag names a source's content or its pins. No file has the pins of such a source."""
    keys = (*LOCATIONS, *SELECTORS, "sha256", "imports", "files")
    return any(is_from_flag(child) for key in keys if (child := source.child(key)))


def assign(node: Node | None, keys: Sequence[tuple[str, Place]], value: Node) -> Node:
    """Set the field that `keys` lead to. A mapping is merged into the one that is there, as under `extends`."""
    if not keys:
        return value if node is None else merge(node, value)
    key, place = keys[0]
    node = Node({}, place) if node is None or node.value is None else node
    children = node.value if isinstance(node.value, dict) else {}
    if isinstance(node.value, list) or (key.isdecimal() and key not in children):
        return _assign_item(node, keys, value)
    child = assign(children.get(key), keys[1:], value)
    if len(keys) == 1 or child.key is None:
        child = replace(child, key=place)
    if key in LOCATIONS and len(keys) == 1:
        node, children = Node({}, place), _relocated(children, key)  # its errors now point at the flag
    elif len(keys) > 1 or isinstance(child.value, dict):  # `child` has what is kept of the old value
        return replace(node, value=children | {key: child})
    return replace(node, value=merge(replace(node, value=children), Node({key: child}, place)).value)


def _assign_item(node: Node, keys: Sequence[tuple[str, Place]], value: Node) -> Node:
    """Change or append a list item. A single item needs no index, and may be written without the brackets."""
    key, place = keys[0]
    items = list(node.value) if isinstance(node.value, list) else [node] if node.value else []
    if not key.isdecimal() and len(items) == 1:
        return replace(node, value=[assign(items[0], keys, value)])
    if not key.isdecimal() or len(key) > 9 or int(key) > len(items):
        message = f"This is a list of {pluralize(len(items), 'item')}, which has no `{redact_text(key)[:80]}`."
        indices = f"Use an index from 0 to {len(items) - 1}, or" if items else "Use the index"
        raise SpecError(
            OVERRIDE_APPLIES.fail(message, fix=f"{indices} {len(items)} to add an item.", **place.details())
        )
    index = int(key)
    items[index : index + 1] = [assign(items[index] if index < len(items) else None, keys[1:], value)]
    return replace(node, value=items)


def _relocated(source: Mapping[str, Node], location: str) -> dict[str, Node]:
    """What a source keeps when it gets a new location: its settings, and whatever other flags gave it."""
    if not any(key in source for key in LOCATIONS):
        return dict(source)
    stale = (*_OF_THE_CONTENT, "labeller", *(["file"] if location == "path" else []))
    kept = {key: node for key, node in source.items() if key not in stale or is_from_flag(node)}
    return {key: node for key, node in kept.items() if key not in LOCATIONS}


def _parsed(flag: str, line: int, folder: str) -> tuple[list[tuple[str, Place]], Node]:
    """A flag's keys and value. Their positions make an error quote the flag, with its number as the line."""
    path, equals, text = flag.partition("=")
    if not equals or not path.isprintable() or not all(key.strip() for key in path.split(".")):
        raise ExpspecError(f"`--set {redact_text(flag)[:80]}` is not PATH=VALUE.", fix=OVERRIDE_APPLIES.fix)
    try:
        flag.encode()
    except UnicodeError:
        raise ExpspecError(f"The value of `--set {path}` is not valid UTF-8.", fix="Type it again.") from None
    prefix, above = f"{FLAG} {path}=", "\n" * line
    text = text.replace("\n", "\n" + " " * len(prefix))
    document = Document(FLAG, above + prefix + text, folder, generation=-2)
    keys, column = [], len(f"{FLAG} ")
    for key in path.split("."):
        keys.append((key.strip(), Place(document, line, column, line, column + len(key))))
        column += len(key) + 1
    if keys[0][0] == "extends":
        fix = "Give the command that spec, or write a spec that extends it."
        raise SpecError(OVERRIDE_APPLIES.fail("`extends` cannot be set here.", fix=fix, **keys[0][1].details()))
    value = parse_document(document, above + " " * len(prefix) + text, Budget())
    return keys, value if value.value is not None else Node(None, keys[-1][1])


def _plain(value: Any) -> Any:
    """A value that JSON has no type for: a numpy number, or a path."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
