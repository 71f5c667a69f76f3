"""Parsing YAML into a tree of nodes with source positions.

Scalars stay text until the field that receives them gives them a type. No stock loader does that: they read `2e-7`
as text, `no` as false, `12:00:00` as a number, and a commit of digits as an integer.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from expspec.core.errors import ExpspecError, SpecError
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.secrets import redact_text
from expspec.core.text import decode, display_path

MAX_BYTES = 1 << 20
MAX_DEPTH = 40
MAX_NODES = 30_000
MAX_EXPANDED_BYTES = 8 << 20
MAX_FILES = 16
MAX_FAULTS = 50
_SNIPPET = 2000

YAML_PARSES = Rule(
    "yaml-parses",
    reason="A spec is one YAML document in which each key appears once and no value can be read in two ways.",
    fix="Correct the YAML at the marked place.",
)
WITHIN_LIMITS = Rule(
    "spec-within-limits",
    reason=f"A spec file has at most {MAX_BYTES >> 20} MiB and {MAX_DEPTH} levels. An `extends` "
    f"chain has at most {MAX_FILES} files. With parents and aliases expanded, a spec has at most "
    f"{MAX_NODES:,} values and {MAX_EXPANDED_BYTES >> 20} MiB of text.",
    fix="Keep data and long prompts in files of their own, and name those files in the spec.",
)

LINE_END = re.compile("\r\n|[\r\n\x85\u2028\u2029]")

_HARMLESS_TABS = re.compile(r"^\t[ \t]*+(?=#|$)", re.MULTILINE)  # before a comment or nothing, they indent nothing
_PASTED_SPACES = re.compile(r"^[ \xa0]+|(?<=[:,-])\xa0+|\xa0(?=#)", re.MULTILINE)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{t}" for t in ("str", "int", "float", "bool", "null", "map", "seq"))}


class Scalar(str):
    """A scalar's text. `folder` is the folder of its file, relative to the loaded spec."""

    quoted: bool = False
    folder: str = "."


@dataclass(frozen=True, eq=False)
class Document:
    """One YAML file. `generation` is 0 for the loaded spec, 1 for its parent, and so on."""

    path: Path
    text: str
    folder: str = "."
    generation: int = 0

    @cached_property
    def lines(self) -> list[str]:
        return LINE_END.split(self.text)


@dataclass
class Budget:
    """How much of the size limits the files of one spec have used so far."""

    files: int = 0
    nodes: int = 0
    text: int = 0


@dataclass(frozen=True, slots=True)
class Place:
    """A span of a document; lines and columns count from 0."""

    document: Document = field(repr=False)
    line: int
    column: int
    end_line: int
    end_column: int

    def details(self) -> dict[str, Any]:
        """This position as keyword arguments for a finding."""
        lines = self.document.lines
        line = min(self.line, len(lines) - 1)
        text = lines[line]
        end = self.end_column if self.end_line == self.line else len(text)
        snippet = redact_text(text) if len(text) <= _SNIPPET else None
        return {
            "file": display_path(self.document.path),
            "line": line + 1,
            "column": self.column + 1,
            "snippet": snippet and snippet.replace("\t", " "),
            "width": max(1, min(end, len(snippet or text)) - self.column),
        }


@dataclass(frozen=True, slots=True)
class Node:
    """A YAML value. `flow` marks `{…}` and `[…]`; `shared` marks a value from an alias or a merge key."""

    value: "Scalar | list[Node] | dict[str, Node] | None"
    place: Place
    key: Place | None = None
    flow: bool = False
    shared: bool = False

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def child(self, name: str | int) -> "Node | None":
        """The named child. Index 0 of a non-list is the node itself, since a single item may replace a list."""
        if isinstance(self.value, dict) and str(name) in self.value:
            return self.value[str(name)]
        if not str(name).isdecimal():
            return None
        items = self.value if isinstance(self.value, list) else [self]
        return items[int(name)] if int(name) < len(items) else None


def read_tree(path: Path, folder: str = ".", budget: Budget | None = None) -> Node:
    """Parse a YAML file. Raises ExpspecError where it cannot be read, and SpecError where it is malformed."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        message = f"Cannot read {display_path(path)}: {error.strerror}."
        raise ExpspecError(message, fix="Give the path of a YAML file.", file=display_path(path)) from None
    if len(content) > MAX_BYTES:
        raise SpecError(WITHIN_LIMITS.fail(f"The file is larger than {MAX_BYTES >> 20} MiB.", file=display_path(path)))
    try:
        text = decode(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        message = f"Byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}."
        raise SpecError(
            YAML_PARSES.fail(message, fix="Save the file as UTF-8.", file=display_path(path), line=line)
        ) from None
    return parse_tree(text, path, folder, budget)


def parse_tree(text: str, path: Path, folder: str = ".", budget: Budget | None = None) -> Node:
    budget = budget or Budget()
    document = Document(path, text, folder, budget.files)
    budget.files += 1
    return parse_document(document, text, budget)


def parse_document(document: Document, text: str, budget: Budget) -> Node:
    """Parse `text`, which is the document's own or has some of it blanked out."""
    try:
        return _built(document, text, budget)
    except SpecError as error:
        # Text from a web page has no-break spaces. They are read as spaces only if parsing fails otherwise.
        respaced = _PASTED_SPACES.sub(lambda match: " " * len(match[0]), text) if "\xa0" in text else text
        if respaced == text or error.findings[0].rule != YAML_PARSES.id:
            raise
    return _built(document, respaced, budget)


def _built(document: Document, text: str, budget: Budget) -> Node:
    builder = _Builder(document, yaml.parse(_HARMLESS_TABS.sub("", text), Loader=_LOADER), budget)
    try:
        root = builder.root()
    except yaml.YAMLError as error:
        raise SpecError(*builder.errors, _syntax_error(error, document, text)) from None
    if builder.errors:
        raise SpecError(*builder.errors)
    return root


class _Builder:
    def __init__(self, document: Document, events: Iterator[Any], budget: Budget) -> None:
        self.document = document
        self.events = events
        self.errors: list[Finding] = []
        self.anchors: dict[str, tuple[Node, int, int, int]] = {}
        self.spent = budget
        self.deepest = 0

    def root(self) -> Node:
        roots = [self.node(next(self.events), 0) for e in self.events if isinstance(e, yaml.DocumentStartEvent)]
        filled = [root for root in roots if root.value is not None]
        if len(filled) > 1:
            self.report(filled[1].place, "A second YAML document starts here.", "Keep one document in each file.")
        return filled[0] if filled else Node(None, Place(self.document, 0, 0, 0, 0))

    def node(self, event: Any, depth: int) -> Node:
        start, end = event.start_mark, event.end_mark
        place = Place(self.document, start.line, start.column, end.line, end.column)
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event.anchor or "", place, depth)
        nodes, text, deepest, self.deepest = self.spent.nodes, self.spent.text, self.deepest, 0
        self.spend(place, 1, len(getattr(event, "value", "")), depth)
        if event.tag not in _TAGS:
            self.report(place, f"The tag {event.tag} has no meaning in a spec.", "Remove the tag, or quote the value.")
        if isinstance(event, yaml.ScalarEvent):
            node = Node(self.scalar(event), place)
        else:
            items = []
            while not isinstance(inner := next(self.events), yaml.CollectionEndEvent):
                items.append(self.node(inner, depth + 1))
            if event.flow_style:
                self.check_commas(items)
            end = inner.end_mark or end
            place = Place(self.document, start.line, start.column, end.line, end.column)
            value = items if isinstance(event, yaml.SequenceStartEvent) else self.mapping(items)
            node = Node(value, place, flow=bool(event.flow_style))
        if event.anchor:
            self.anchors[event.anchor] = (node, self.spent.nodes - nodes, self.spent.text - text, self.deepest - depth)
        self.deepest = max(self.deepest, deepest)
        return node

    def scalar(self, event: Any) -> Scalar | None:
        quoted = bool(event.style) or event.tag == "tag:yaml.org,2002:str"
        if not quoted and event.value in _NULLS:
            return None
        scalar = Scalar(event.value)
        scalar.quoted, scalar.folder = quoted, self.document.folder
        return scalar

    def alias(self, name: str, place: Place, depth: int) -> Node:
        if name not in self.anchors:
            self.report(
                place, f"The anchor &{name} is not defined before this alias.", "Define it above, or quote this."
            )
            self.spend(place, 1, 0, depth)
            return Node(None, place)
        node, nodes, text, height = self.anchors[name]
        self.spend(place, nodes, text, depth + height)
        return replace(node, shared=True)

    def mapping(self, items: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, node in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key.value, Scalar):
                self.report(key.place, "A key must be a name.", "Quote the text if the braces are part of it.")
            elif key.value == "<<" and not key.value.quoted:
                self.merge(merged, key.place, node)
            elif key.value[:1] == "\xa0" and not key.value.quoted:
                self.report(key.place, "This key starts with a no-break space.", "Use plain spaces.")
            elif key.value in own:
                first = (own[key.value].key or key.place).line + 1
                self.report(key.place, f"`{key.value}` is already set on line {first}.", "Keep one of the two.")
            else:
                own[str(key.value)] = Node(node.value, node.place, key.place, node.flow, node.shared)
        return merged | own

    def merge(self, merged: dict[str, Node], place: Place, sources: Node) -> None:
        """Apply a `<<` merge key. Earlier sources take precedence."""
        for source in sources.value if isinstance(sources.value, list) else [sources]:
            if not isinstance(source.value, dict):
                self.report(place, "`<<` merges mappings only.", "Give it an alias of a mapping.")
                continue
            for name, item in source.value.items():
                if name not in merged:
                    merged[name] = item if item.shared else Node(item.value, item.place, item.key, item.flow, True)

    def check_commas(self, items: list[Node]) -> None:
        """Reject `4,041` inside brackets, which YAML reads as two items."""
        scalars = [item for item in items if isinstance(item.value, Scalar) and not item.value.quoted]
        for left, right in pairwise(scalars):
            touching = (right.place.line, right.place.column) == (left.place.line, left.place.end_column + 1)
            if touching and re.fullmatch(r"\d{1,3},\d{3}", written := f"{left.value},{right.value}"):
                fix = f"Write {left.value}{right.value} for one number, or put a space after the comma for two."
                place = replace(left.place, end_column=right.place.end_column)
                self.report(place, f"Inside brackets, {written} could be one number or two values.", fix)

    def spend(self, place: Place, nodes: int, text: int, depth: int) -> None:
        self.spent.nodes += nodes
        self.spent.text += text
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise SpecError(WITHIN_LIMITS.fail(f"Values are nested more than {MAX_DEPTH} deep.", **place.details()))
        if self.spent.nodes > MAX_NODES or self.spent.text > MAX_EXPANDED_BYTES:
            message = f"With aliases expanded, the spec exceeds {MAX_NODES:,} values or {MAX_EXPANDED_BYTES >> 20} MiB."
            raise SpecError(WITHIN_LIMITS.fail(message, **place.details()))

    def report(self, place: Place, message: str, fix: str) -> None:
        if len(self.errors) < MAX_FAULTS:
            self.errors.append(YAML_PARSES.fail(message, fix=fix, **place.details()))


def _syntax_error(error: yaml.YAMLError, document: Document, text: str) -> Finding:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        odd = re.search("[^\t\n\x20-\x7e\x85\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]", text)
        line = text.count("\n", 0, odd.start() if odd else 0) + 1
        message = f"The file contains the control character {odd[0]!a}." if odd else "The file is not text."
        return YAML_PARSES.fail(
            message, fix="Remove it, or check the path.", file=display_path(document.path), line=line
        )
    details = Place(document, mark.line, mark.column, mark.line, mark.column + 1).details()
    source = document.lines[details["line"] - 1]
    if re.search("nesting|depth", getattr(error, "problem", None) or ""):
        return WITHIN_LIMITS.fail(f"Values are nested more than {MAX_DEPTH} deep.", **details)
    if re.match(r" *\t", source):
        message = "This line is indented with a tab, and YAML does not say how wide a tab is."
        return YAML_PARSES.fail(message, fix="Indent with spaces.", **details)
    if source.startswith("```"):
        return YAML_PARSES.fail("This line is a Markdown fence.", fix="Remove both fences.", **details)
    if re.match(r"(<{7}|={7}|>{7})( |$)", source) or "\n=======\n" in text:
        return YAML_PARSES.fail("The file contains the markers of a merge conflict.", fix="Resolve it.", **details)
    problem, context = getattr(error, "problem", ""), getattr(error, "context", None)
    began = getattr(error, "context_mark", None)
    where = f" ({context} that starts on line {began.line + 1})" if context and began else ""
    fix = "Check the indentation, brackets and quotes. Quote a value that contains `: ` or starts with a symbol."
    return YAML_PARSES.fail(f"Not valid YAML: {problem}{where}.", fix=fix, **details)
