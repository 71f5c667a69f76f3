"""A recipe as a flat set of keys, and where each one goes in the spec."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.rules import Rule
from expspec.core.secrets import named_secrets, redact_text
from expspec.core.text import display_path
from expspec.spec import trl_keys
from expspec.spec.tree import Document, Node, Place, Scalar

IMPORTABLE = Rule(
    "recipe-importable",
    reason="A recipe becomes a spec only if its method, model, data, adapter, optimizer and batch size can be kept.",
    fix="Correct the recipe.",
)

TRL, LLAMA_FACTORY, AXOLOTL, SWIFT = "TRL", "LLaMA-Factory", "Axolotl", "ms-swift"


def node_of(value: Any, place: Place, key: Place | None = None) -> Node:
    """A value as the node that YAML would have given."""
    if isinstance(value, dict):
        return Node({str(name): node_of(item, place) for name, item in value.items()}, place, key)
    if isinstance(value, list):
        return Node([node_of(item, place) for item in value], place, key)
    return Node(None if value is None else Scalar(str(value).lower() if isinstance(value, bool) else value), place, key)


@dataclass(frozen=True)
class Command:
    """The training command of a shell script. `action` is its subcommand, and `config` the file that it names.

    `variables` has those that the script sets; a value is None if only running the script would give it.
    """

    tool: str
    action: str | None
    config: str | None
    arguments: dict[str, Node]
    variables: dict[str, str | None]
    launcher: list[str]


@dataclass
class Key:
    """One key of a recipe. `to` is the spec field that it maps to; for a dropped key, `reason` says why.

    An `implied` key is not written in the recipe: it is the tool's default.
    """

    written: str
    node: Node
    to: str | None = None
    reason: str | None = None
    affects_training: bool = False
    implied: bool = False

    @property
    def value(self) -> Any:
        return trl_keys.as_trl_reads(self.node.plain())

    @property
    def position(self) -> dict[str, Any]:
        """The key's position, as keywords of a finding. The source line is hidden, since it may have a credential."""
        return (self.node.key or self.node.place).details() | {"snippet": None}

    def violation(self, message: str, fix: str = IMPORTABLE.fix) -> RuleViolation:
        return RuleViolation(IMPORTABLE.fail(message, fix=fix, **self.position))

    def unsupported(self, what: str, fix: str | None = None) -> RuleViolation:
        """The refusal of a key that asks for something which expspec cannot train."""
        fix = fix or f"To train without it, remove `{self.written}` from a copy of the recipe, and import that."
        return self.violation(f"`{self.written}` asks for {what}, which expspec does not support.", fix)


@dataclass
class Recipe:
    """A recipe's keys. `pending` has those not yet converted or dropped, by their current TRL names."""

    path: Path
    keys: list[Key] = field(default_factory=list)
    pending: dict[str, Key] = field(default_factory=dict)
    groups: set[str] = field(default_factory=set)
    tool: str = TRL
    command: Command | None = None

    def add(self, name: str, written: str, node: Node) -> None:
        """Add a key, which overrides an earlier one of the same name."""
        key = Key(redact_text(written), node)
        self.keys.append(key)
        if name in self.pending:
            self.drop(name, f"`{key.written}` in {display_path(node.place.document.path)} overrides it.")
        self.pending[name] = key
        if any(named_secrets(node.plain(), written)) or key.written != written:
            self.drop(
                name,
                "It contains a credential. Pass that to the job as an environment variable.",
                affects_training=True,
            )

    def imply(self, name: str, value: Any) -> None:
        """Give a key the tool's default, unless the recipe sets it."""
        if self.peek(name) is None:
            self.drop(name, "It is empty.")
            place = Place(Document(self.path, ""), 0, 0, 0, 0)
            self.pending[name] = Key(name, node_of(value, place), implied=True)
            self.keys.append(self.pending[name])

    def rename(self, name: str, to: str, value: Any = None) -> None:
        """Give a key TRL's name for it, and optionally its value in TRL's form."""
        if name not in self.pending:
            return
        key = self.pending.pop(name)
        self.drop(to, f"`{key.written}` overrides it.")
        self.pending[to] = key
        if value is not None:
            key.node = node_of(value, key.node.place, key.node.key)

    def peek(self, name: str, default: Any = None) -> Any:
        value = self.pending[name].value if name in self.pending else None
        return default if value is None else value

    def take(self, name: str, to: str, default: Any = None) -> Any:
        """Mark a key as mapped to the field `to`, and return its value."""
        value = self.peek(name, default)
        if name in self.pending:
            self.pending.pop(name).to = to
        return value

    def text(self, name: str, to: str) -> str | None:
        """Take a key's value as written, so that a revision made of digits stays text."""
        key = self.pending.get(name)
        if key is not None and isinstance(key.node.value, dict | list):
            raise key.violation(f"`{key.written}` must be text.")
        self.take(name, to)
        return str(key.node.value) if key and key.node.value else None

    def words(self, name: str, to: str, separator: str | None = None) -> list[str]:
        """Take a key's values as written. It may be a list, or one text that is split at `separator`."""
        key = self.pending.get(name)
        self.take(name, to)
        value = key.node.plain() if key else None
        if isinstance(value, str):
            value = [word.strip() for word in value.split(separator)] if separator else [value]
        if key and value and not (isinstance(value, list) and all(isinstance(word, str) for word in value)):
            raise key.violation(f"`{key.written}` must be a name or a list of names.")
        return [str(word) for word in value or () if word]

    def number(self, name: str, to: str, default: Any, kind: str = "int", least: float = 1) -> Any:
        key = self.pending.get(name)
        self.take(name, to)
        if key is None or key.node.value is None:
            return default
        try:
            number = trl_keys.typed({"types": [kind]}, key.node.plain())
        except ValueError as expected:
            raise key.violation(f"`{key.written}` must be {expected}.") from None
        if number < least:
            raise key.violation(f"`{key.written}` must be at least {least}.")
        return number

    def flag(self, name: str, to: str, default: bool = False) -> bool:
        return bool(self.number(name, to, default, "bool", least=0))

    def drop(self, name: str, reason: str, *, affects_training: bool = False) -> None:
        if name in self.pending:
            key = self.pending.pop(name)
            key.reason, key.affects_training = reason, affects_training

    def missing(self, what: str, key: str) -> RuleViolation:
        fix = f"Add `{key}`, which its launch command may have passed."
        return RuleViolation(IMPORTABLE.fail(f"The recipe names no {what}.", fix=fix, file=display_path(self.path)))

    def keys_starting_with(self, *prefixes: str) -> list[str]:
        return [name for name in self.pending if name.startswith(prefixes)]

    def locate(self, written: str) -> Path:
        """Resolve a recipe's path, against the working directory or a folder above the recipe."""
        path = Path(os.path.expanduser(written))
        found = (start / path for start in (Path.cwd(), *self.path.absolute().parents) if os.path.exists(start / path))
        return next(found, Path.cwd() / path)
