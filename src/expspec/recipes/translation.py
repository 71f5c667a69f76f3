"""The spec that a recipe is becoming."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.recipes.recipe import Recipe

ASSUMED = Rule(
    "recipe-says-enough",
    reason="A recipe leaves the GPUs to the launch command, and its other settings to the defaults of a TRL release "
    "that it does not name. Both decide what is trained.",
    fix="Check the spec's value against how the recipe was run.",
)


@dataclass
class Translation:
    """`release` is the TRL release that the recipe was written for, where known. `files` go beside the spec."""

    recipe: Recipe
    out: Path
    method: str
    release: tuple[int, ...] | None = None
    spec: dict[str, Any] = field(default_factory=dict)
    files: dict[Path, bytes] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def on_cpu(self) -> bool:
        return bool(self.spec["target"]["device"].lower() == "cpu")

    def set(self, path: str, value: Any) -> None:
        *parents, name = path.split(".")
        section = self.spec
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value

    def get(self, path: str) -> Any:
        value: Any = self.spec
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def unset(self, path: str) -> None:
        """Remove a field, and a section that it leaves empty."""
        parent, _, name = path.rpartition(".")
        section = self.get(parent) if parent else self.spec
        if isinstance(section, dict):
            section.pop(name, None)
            if parent and not section:
                self.unset(parent)

    def carry(self, name: str, to: str, default: Any = None) -> None:
        """Put the key's value into a field; without the key, TRL's default where ours differs."""
        if (value := self.recipe.take(name, to, default)) is not None:
            self.set(to, value)

    def assume(self, field: str, message: str, fix: str = ASSUMED.fix) -> None:
        self.findings.append(ASSUMED.warn(message, fix=fix, field=field))

    def before(self, *release: int) -> bool:
        """Whether the recipe is known to be older than this release of TRL."""
        return self.release is not None and self.release < release

    def from_spec(self, written: str) -> str:
        """A path of the recipe's, as the spec must name it."""
        if written.startswith(("/", "~")):
            return written
        return os.path.relpath(os.path.realpath(self.recipe.locate(written)), os.path.realpath(self.out.parent))
