"""Which name transformers and PEFT give a saved tensor as they load it, known without importing them.

`tools/loader_table.py` writes the table, and tests hold this module to the real loaders.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from expspec.models.architectures import known_architecture, quantization
from expspec.models.layout import Architecture

PEFT_PREFIX = "base_model.model."

# transformers applies these after the renamings of every class.
_LEGACY: list[list[Any]] = [
    [None, r"LayerNorm\.gamma(?!\w)", ["LayerNorm.weight"]],
    [None, r"LayerNorm\.beta(?!\w)", ["LayerNorm.bias"]],
    [None, r"^(?:model\.language_model\.model|language_model\.model\.model)(?!\w)", ["model.language_model"]],
]


class Loaded(NamedTuple):
    """The model's names for one saved tensor. If `converted`, it is stacked, split or transposed on the way."""

    names: tuple[str, ...]
    converted: bool = False


class _Renaming:
    """One pattern. With a `scope`, it applies only inside that submodule."""

    def __init__(self, prefix: str, scope: str | None, source: str, targets: Sequence[str]) -> None:
        inside = f"{scope}." if scope else ""
        self.scopes = ("",) if scope is None else (f"{prefix}.{inside}" if prefix else inside, inside)
        self.source, self.targets = re.compile(source), targets

    def apply(self, name: str) -> list[str]:
        """The new names; none if the pattern does not match."""
        for scope in self.scopes:
            if name.startswith(scope):
                rest = name[len(scope) :]
                if (match := self.source.search(rest)) is None:
                    return []
                group = (match[1] or "") if self.source.groups else ""
                return [scope + rest.replace(match[0], target.replace(r"\1", group), 1) for target in self.targets]
        return []


class Loader:
    """How one class of transformers loads a checkpoint.

    With an `architecture`, every tensor of the model is known. Without one, only its outermost modules are.
    """

    def __init__(self, name: str, entry: Mapping[str, Any], architecture: Architecture | None) -> None:
        self.name, self.architecture = name, architecture
        self.head: str | None = entry.get("head")
        self._prefix = prefix = entry.get("prefix", "")
        self._top, self._inner = set(entry["top"]), set(entry.get("inner", ()))
        self._renamings = [_Renaming(prefix, *pattern) for pattern in (*entry.get("renames", ()), *_LEGACY)]
        self._converters = [_Renaming(prefix, *pattern) for pattern in entry.get("converts", ())]
        self._ignored = [re.compile(pattern) for pattern in entry.get("ignored", ())]
        self._renames_adapters = bool(entry.get("renames_adapters"))
        modules = architecture.modules if architecture else ()
        self.shapes = {f"{module.name}.{part}": shape for module in modules for part, shape in module.shapes.items()}
        self.has: Callable[[str], bool] = self.shapes.__contains__ if architecture else self._is_in_a_module

    def load(self, saved: str) -> Loaded:
        """Where `from_pretrained` puts a tensor. It drops one whose name the model does not have."""
        renamed = self._renamed(saved)
        converted = self._converted(renamed)
        names = tuple(map(self._with_right_prefix, converted or [renamed]))
        if not self.has(names[0]) and self.has(saved):
            return Loaded((saved,))
        return Loaded(names, bool(converted))

    def ignores(self, name: str) -> bool:
        """Whether the class drops this tensor on purpose, as it does the layers for multi-token prediction."""
        return any(pattern.search(name) for pattern in self._ignored)

    def adapter_key(self, key: str) -> str:
        """The key under which PEFT loads a LoRA tensor. It follows the renamings of some model types only."""
        if not self._renames_adapters:
            return key
        renamed = self._renamed(key.replace(f"{PEFT_PREFIX}model.", "model.", 1).replace(PEFT_PREFIX, "", 1))
        key = key if key.endswith(renamed) else renamed
        return key if key.startswith("base_model.") else PEFT_PREFIX + key

    def stacks_adapter(self, module: str) -> bool:
        """Whether PEFT stacks this module's LoRA tensors with those of the other experts."""
        return self._renames_adapters and bool(self._converted(f"{module}.weight"))

    def _renamed(self, name: str) -> str:
        for renaming in self._renamings:
            if renamed := renaming.apply(name):
                name = renamed[0]
        return name

    def _converted(self, name: str) -> list[str]:
        for converter in self._converters:
            if names := converter.apply(name):
                return names
        return []

    def _with_right_prefix(self, name: str) -> str:
        """A checkpoint of the model with a head loads into the one without, and the other way round."""
        prefix = f"{self._prefix}."
        if name.startswith(prefix) and self.has(name[len(prefix) :]):
            return name[len(prefix) :]
        return prefix + name if self.has(prefix + name) else name

    def _is_in_a_module(self, name: str) -> bool:
        first, _, rest = name.partition(".")
        return rest.partition(".")[0] in self._inner if first == self._prefix else first in self._top


def loader_of(config: Mapping[str, Any]) -> Loader | None:
    """The loader of the class that a config names, or None if transformers has no such class for generating text."""
    name = class_name(config)
    if name is None:
        name = next((name for name, entry in _table().items() if entry["type"] == config.get("model_type")), None)
    if name is None or name not in _table():
        return None
    # A quantised checkpoint has other tensors than the model's architecture says.
    return Loader(name, _table()[name], None if quantization(config) else known_architecture(config))


def class_name(config: Mapping[str, Any]) -> str | None:
    """The class that a config names. FSDP2 puts its own name in front."""
    names = config.get("architectures")
    return str(names[0]).removeprefix("FSDP") if isinstance(names, list) and names else None


@functools.cache
def _table() -> dict[str, dict[str, Any]]:
    return dict(json.loads(Path(__file__).with_name("loader_table.json").read_bytes()))
