"""Merging one spec into another, as `extends`, a study's arms and `--set` do."""

from dataclasses import replace

from expspec.spec.model import METHOD_SECTIONS
from expspec.spec.tree import Node

LOCATIONS = ("repo", "git", "path", "function", "builtin")
# A child spec that changes one of these selects other content, so the parent's hash and sizes no longer apply.
SELECTORS = ("revision", "file", "split", "subset")
_EXCLUDES = {"steps": "epochs", "epochs": "steps", "warmup_steps": "warmup_ratio", "warmup_ratio": "warmup_steps"}


def merge(parent: Node, child: Node) -> Node:
    """Merge `child` into `parent`. Mappings are merged; lists, and sources with a new location, are replaced."""
    if not isinstance(parent.value, dict) or not isinstance(child.value, dict):
        return child
    if any(key in child.value for key in LOCATIONS) and any(key in parent.value for key in LOCATIONS):
        return child
    merged = dict(parent.value)
    if any(key in parent.value for key in LOCATIONS):
        for pin in _outdated(parent.value, child.value):
            merged.pop(pin, None)
    for key, node in child.value.items():
        if node.value is not None and key in _EXCLUDES and _EXCLUDES[key] not in child.value:
            merged.pop(_EXCLUDES[key], None)
        merged[key] = merge(parent.value[key], node) if key in parent.value else node
    if method := child.value.get("method"):
        for section in METHOD_SECTIONS.keys() - {str(method.value).lower(), *child.value}:
            merged.pop(section, None)
    return replace(child, value=merged)


def _outdated(parent: dict[str, Node], child: dict[str, Node]) -> tuple[str, ...]:
    if all(key in parent and parent[key].value == child[key].value for key in SELECTORS if key in child):
        return ()
    return ("rows",) if "path" in parent else ("sha256", "rows", "bytes")
