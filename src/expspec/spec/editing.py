"""Editing a spec's files in place, keeping comments, layout, encoding and line endings."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.jsonio import write_atomic
from expspec.core.text import decode, display_path, encoding_of
from expspec.spec import anchors
from expspec.spec.loader import field_parts
from expspec.spec.tree import LINE_END, Document, Node, Place, parse_tree

# A pin is written to the nearest file that defines its source, next to the first of these keys that it has.
_BESIDE = ("file", "split", "subset", "revision", "path", "repo", "git", "function")
_PINS = ("revision", "sha256", "rows", "bytes", "imports", "files")
_SHARED = ("sha256", "imports")
_MARKED = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}

Position = tuple[int, int]


def set_pins(tree: Node, pins: Mapping[str, Mapping[str, Any]]) -> list[Path]:
    """Write each source's pins into the file that defines that source. Returns the files written.

    Raises ExpspecError, before changing any file, if one cannot be edited without loss.
    """
    files: dict[Document, _File] = {}
    for name, values in pins.items():
        node = node_of(tree, name)
        beside = [child for key in _BESIDE if (child := node.child(key)) and child.value is not None]
        anchor = min(beside, key=lambda child: (_key(child).document.generation, child.shared))
        for key, value in values.items():
            old = node.child(key)
            nearer = old is not None and _key(old).document.generation < _key(anchor).document.generation
            sibling = old if old is not None and nearer else anchor
            document = _key(sibling).document
            if document not in files:
                files[document] = _File(document)
            files[document].set(sibling, key, value)
    contents = {document.path: file.edited() for document, file in files.items()}
    for path, content in contents.items():
        write_atomic(path, content)
    return list(contents)


def inherits_pins(tree: Node, fields: Iterable[str]) -> bool:
    """Whether any of these sources takes a pin from elsewhere, through an alias or a merge key."""
    pins = (node_of(tree, name).child(key) for name in fields for key in _PINS)
    return any(pin is not None and pin.shared for pin in pins)


@dataclass
class _File:
    """The pending edits of one file. `holders` maps each key's position to the mapping that contains it."""

    document: Document
    pins: dict[tuple[Position, str], tuple[Node, Node, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tree = parse_tree(self.document.text, self.document.path)
        self.holders: dict[Position, Node] = {}
        for mapping in _mappings(self.tree):
            for item in _own(mapping):
                self.holders.setdefault(_start(_key(item)), mapping)

    def set(self, sibling: Node, key: str, value: Any) -> None:
        """Set `key` in the mapping in which `sibling` is written."""
        mapping = self.holders.get(_start(_key(sibling)))
        if mapping is None:
            raise self.violation("The pins cannot be written into this layout")
        if self.pins.setdefault((_start(mapping.place), key), (mapping, sibling, value))[2] != value:
            raise self.violation(f"Two sources share one mapping through an alias, and each needs its own `{key}`")

    def edits(self) -> list[tuple[Position, Position, str]]:
        """Each span to replace, in order, with its new text."""
        shared = self.shared_hashes()
        # Strings are always quoted, so that no reader takes a hash of digits for a number.
        texts = {place: json.dumps(value, ensure_ascii=False) for place, (_, _, value) in self.pins.items()}
        shared.sort(key=lambda place: self.edit(place, "")[0])
        values = []
        for place in shared:
            mapping, _, value = self.pins[place]
            old, function = self.written(mapping, place[1]), mapping.child("function")
            file = str(function and function.value).rpartition(":")[0]
            values.append(anchors.Value(file, value, _anchor(old) if old else None))
        texts |= zip(shared, anchors.shared_texts(values, self.document.text), strict=True)
        return sorted((self.edit(place, text) for place, text in texts.items()), key=lambda edit: edit[:2])

    def shared_hashes(self) -> list[tuple[Position, str]]:
        """The pins of functions that import local modules. They alias each other, so all are rewritten together."""
        functions = {_start(mapping.place): mapping for mapping in self.holders.values() if mapping.child("function")}
        importing = [
            at for at, mapping in functions.items() if mapping.child("imports") or (at, "imports") in self.pins
        ]
        if self.tree.flow or not any((at, key) in self.pins for at in importing for key in _SHARED):
            return []  # a spec that is written as JSON stays JSON
        for at in importing:
            for key in _SHARED:
                if (old := self.written(functions[at], key)) and old.value is not None:
                    self.pins.setdefault((at, key), (functions[at], old, old.plain()))
        return [place for place in self.pins if place[0] in importing and place[1] in _SHARED]

    def written(self, mapping: Node, key: str) -> Node | None:
        """The mapping's own value for a key, and not one from a merge key."""
        old = mapping.child(key)
        return old if old is not None and self.holders.get(_start(_key(old))) is mapping else None

    def edit(self, place: tuple[Position, str], text: str) -> tuple[Position, Position, str]:
        (mapping, sibling, _), key = self.pins[place], place[1]
        if old := self.written(mapping, key):
            return _replacement(old, text)
        start, inserted = _insertion(mapping, sibling, key, text)
        return start, start, inserted

    def edited(self) -> bytes:
        path = self.document.path
        raw = path.read_bytes()
        if decode(raw) != self.document.text:
            raise self.violation("The file changed while its pins were being computed", "Run the command again.")
        if not os.access(path, os.W_OK):
            raise self.violation("The file is read-only", "Make it writable.")
        mark = next((mark for mark in _MARKED if raw.startswith(mark)), b"")
        encoding = _MARKED.get(mark) or encoding_of(raw[:4])
        content = mark + self.applied(raw.removeprefix(mark).decode(encoding)).encode(encoding)
        if not self.is_intact(decode(content)):
            raise self.violation("The pins cannot be written into this layout")
        return content

    def is_intact(self, text: str) -> bool:
        """Whether the edited text differs from the original only in its pins, and these parse as they were written."""
        try:
            tree = parse_tree(text, self.document.path)
        except ExpspecError:
            return False
        values = (json.dumps(value, ensure_ascii=False) for _, _, value in self.pins.values())
        written = set().union(*(_texts(parse_tree(value, self.document.path)) for value in values))
        return _without_pins(tree.plain()) == _without_pins(self.tree.plain()) and written <= _texts(tree)

    def applied(self, text: str) -> str:
        offsets = [0, *(match.end() for match in LINE_END.finditer(text))]
        first_end = re.search("\r\n?|\n", text)
        pieces, done = [], 0
        for start, end, new in self.edits():
            pieces += [
                text[done : offsets[start[0]] + start[1]],
                new.replace("\n", first_end[0] if first_end else "\n"),
            ]
            done = offsets[end[0]] + end[1]
        return "".join(pieces) + text[done:]

    def violation(self, cause: str, fix: str = "Write each source as a plain mapping of its own.") -> ExpspecError:
        return ExpspecError(f"{cause}; nothing was changed.", fix=fix, file=display_path(self.document.path))


def node_of(tree: Node, name: str) -> Node:
    """The mapping of the source or function at this field."""
    for part in field_parts(name):
        tree = tree.child(part) or tree
    return tree


def _key(node: Node) -> Place:
    return node.key or node.place


def _start(place: Place) -> Position:
    return place.line, place.column


def _mappings(node: Node) -> Iterator[Node]:
    if isinstance(node.value, dict):
        yield node
        for child in node.value.values():
            yield from _mappings(child)
    elif isinstance(node.value, list):
        for child in node.value:
            yield from _mappings(child)


def _own(node: Node) -> list[Node]:
    """A mapping's items, without those that a merge key brought in from earlier in the file."""
    items = node.value.values() if isinstance(node.value, dict) else ()
    return [item for item in items if _start(_key(item)) >= _start(node.place)]


def _end(node: Node) -> Position:
    """The end position of a value's text. An alias has its anchor's position, and a block extends to the next key."""
    key, place = _key(node), node.place
    lines = key.document.lines
    if node.shared and _start(place) < _start(key):
        alias = re.compile(r"\s*:\s*\*[^\s,\]}]+").match(lines[key.end_line], key.end_column)
        return key.end_line, alias.end() if alias else key.end_column
    if isinstance(node.value, dict) and _own(node) and not node.flow:
        return max(map(_end, _own(node)))
    if isinstance(node.value, list) and node.value and not node.flow:
        return _end(node.value[-1])
    if place.end_column == 0 and place.end_line > place.line:
        return place.end_line - 1, len(lines[place.end_line - 1])
    return place.end_line, place.end_column


def _replacement(node: Node, text: str) -> tuple[Position, Position, str]:
    """The edit that replaces a value. A value on its own line stays there, since a comment may precede it."""
    key, place = _key(node), node.place
    after_key = (key.end_line, key.end_column)
    text = f"&{anchor} {text}" if (anchor := _anchor(node)) else text
    if place.line > key.line and place.column > key.column and node.value is not None:
        return _start(place), _end(node), text
    return after_key, max(after_key, _end(node)), f": {text}"


def _anchor(node: Node) -> str | None:
    key, place = _key(node), node.place
    is_alias = _start(place) < _start(key)
    found = None if is_alias else re.match(r"&([^\s,\]}]+)", key.document.lines[place.line][place.column :])
    return found[1] if found else None


def _insertion(mapping: Node, sibling: Node, key: str, text: str) -> tuple[Position, str]:
    if mapping.flow:
        return max(map(_end, _own(mapping))), f", {key}: {text}"
    line = _end(sibling)[0]
    indent = " " * _key(sibling).column
    return (line, len(mapping.place.document.lines[line])), f"\n{indent}{key}: {text}"


def _texts(node: Node) -> set[str]:
    if isinstance(node.value, dict | list):
        return set().union(*map(_texts, node.value.values() if isinstance(node.value, dict) else node.value))
    return {str(node.value)}


def _without_pins(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_pins(item) for key, item in value.items() if key not in _PINS}
    return [_without_pins(item) for item in value] if isinstance(value, list) else value
