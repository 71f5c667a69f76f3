"""Writing values into a spec's files in place, keeping comments, layout, encoding and line ends."""

import codecs
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.jsonio import write_atomic
from expspec.core.text import decode, encoding_of, shown
from expspec.spec.loader import field_parts
from expspec.spec.tree import Node, Place, parse_tree, read_tree

# A pin is written beside the most specific key that says what is pinned.
_BESIDE = ("file", "split", "subset", "path", "repo", "git", "function")

Position = tuple[int, int]
Edits = dict[tuple[Position, Position, str], str]


def set_pins(tree: Node, pins: Mapping[str, Mapping[str, Any]]) -> list[Path]:
    """For each source's field, set its keys in whichever file names that source. Returns the files written."""
    edits: dict[Path, Edits] = defaultdict(dict)
    for field, values in pins.items():
        node = tree
        for part in field_parts(field):
            node = node.child(part) or node
        candidates = [child for key in _BESIDE if (child := node.child(key)) and child.value is not None]
        anchor = next((child for child in candidates if not child.shared), candidates[0])
        home = _holder(anchor)
        for key, value in values.items():
            old = node.child(key)
            nearer = old is not None and not old.shared and old.place.document == node.place.document
            target = old if nearer else home.child(key)
            if target is not None and (not target.shared or target.key is None or _holder(target) == home):
                start, end, text = _replacement(target, _written(value))
                edits[(target.key or target.place).document.path][start, end, key] = text
            else:
                position, text = _insertion(home, anchor, key, _written(value))
                edits[home.place.document.path][position, position, key] = text
    contents = {path: _edited(path, changes) for path, changes in edits.items()}
    for path, content in contents.items():
        write_atomic(path, content)
    return list(contents)


def _written(value: Any) -> str:
    """Strings are always quoted, so that no reader takes a hash of digits for a number."""
    return json.dumps(value, ensure_ascii=False)


def _holder(child: Node) -> Node:
    """The mapping, in the child's own file, in which its key is written."""
    key = child.key or child.place
    mappings = (node for node in _mappings(read_tree(key.document.path, key.document.folder)))
    return next(node for node in mappings if any(_at(item.key, key) for item in _own(node)))


def _mappings(node: Node) -> Iterator[Node]:
    if isinstance(node.value, dict) and not node.shared:
        yield node
    children = (
        node.value.values() if isinstance(node.value, dict) else node.value if isinstance(node.value, list) else ()
    )
    for child in children:
        yield from _mappings(child)


def _own(node: Node) -> list[Node]:
    """A mapping's items, without those that a merge key brought in from earlier in the file."""
    items = node.value.values() if isinstance(node.value, dict) else ()
    start = (node.place.line, node.place.column)
    return [item for item in items if item.key and (item.key.line, item.key.column) >= start]


def _at(place: Place | None, other: Place) -> bool:
    return place is not None and (place.line, place.column) == (other.line, other.column)


def _end(node: Node) -> Position:
    """Where a value's text ends. An alias keeps its anchor's place, and a block runs on to the next key."""
    key = node.key
    if node.shared and key and (node.place.line, node.place.column) < (key.line, key.column):
        alias = re.compile(r"\s*:\s*\*[^\s,\]}]+").match(key.document.lines[key.end_line], key.end_column)
        return key.end_line, alias.end() if alias else key.end_column
    if isinstance(node.value, dict) and node.value and not node.flow:
        return max(map(_end, node.value.values()))
    return node.place.end_line, node.place.end_column


def _replacement(node: Node, text: str) -> tuple[Position, Position, str]:
    key = node.key or node.place
    start = (key.end_line, key.end_column)
    written = key.document.lines[node.place.line][node.place.column : node.place.end_column]
    anchor = re.match(r"&\S+ ", written) if not node.shared else None
    return start, max(start, _end(node)), f": {anchor[0] if anchor else ''}{text}"


def _insertion(home: Node, anchor: Node, key: str, text: str) -> tuple[Position, str]:
    if home.flow:
        return max(map(_end, _own(home))), f", {key}: {text}"
    line = _end(anchor)[0]
    indent = " " * (anchor.key or anchor.place).column
    return (line, len(home.place.document.lines[line])), f"\n{indent}{key}: {text}"


def _edited(path: Path, edits: Edits) -> bytes:
    raw = path.read_bytes()
    text = decode(raw)
    offsets = [0, *(match.end() for match in re.finditer("[\n\x85\u2028\u2029]", text))]
    for (start, end, _), new in sorted(edits.items(), key=lambda edit: edit[0][:2])[::-1]:
        text = text[: offsets[start[0]] + start[1]] + new + text[offsets[end[0]] + end[1] :]
    try:
        parse_tree(text, path)
    except ExpspecError:
        message = "The pins cannot be written into this layout of the file, which is left as it was."
        raise ExpspecError(message, fix="Write each source as a plain mapping.", file=shown(path)) from None
    encoding = encoding_of(raw[:4])
    if "\r\n" in raw.decode(encoding):
        text = text.replace("\n", "\r\n")
    if raw.startswith(codecs.BOM_UTF16_BE):
        return codecs.BOM_UTF16_BE + text.encode("utf-16-be")
    return text.encode(encoding)
