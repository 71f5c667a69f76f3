"""The state of a recipe's conversion to a spec."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.recipes.recipe import Recipe

ASSUMED = Rule(
    "recipe-says-enough",
    reason="A recipe does not say how many GPUs it ran on, which release supplied its defaults, or what its "
    "tool did to the rows. All of these affect what is trained.",
    fix="Check the spec's value against how the recipe was run.",
)


@dataclass
class Translation:
    """A spec being built. `release` is the recipe's TRL release, if known, and `files` are written beside the spec."""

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

    def copy_key(self, name: str, to: str, default: Any = None) -> None:
        """Copy a key's value to a field. `default` is TRL's default, for a field whose own default differs."""
        if (value := self.recipe.take(name, to, default)) is not None:
            self.set(to, value)

    def assume(self, field: str, message: str, fix: str = ASSUMED.fix) -> None:
        if (finding := ASSUMED.warn(message, fix=fix, field=field)) not in self.findings:
            self.findings.append(finding)

    def before(self, *release: int) -> bool:
        """Whether the recipe is known to be older than this release of TRL."""
        return self.release is not None and self.release < release

    def relative_to_spec(self, written: str) -> str:
        """Make a path from the recipe relative to the spec."""
        if written.startswith(("/", "~")):
            return written
        return self.relative_path(self.recipe.locate(written))

    def relative_path(self, path: Path) -> str:
        return os.path.relpath(os.path.realpath(path), os.path.realpath(self.out.parent))
