"""What planning needs to know about a model folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.text import decode, display_path, join_words
from expspec.models.layout import Architecture, UnknownArchitecture
from expspec.sources.architecture import find_architecture
from expspec.sources.headers import Checkpoint
from expspec.sources.rules import MODEL_WHOLE
from expspec.weights import read_headers

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")


@dataclass(frozen=True)
class ModelFacts:
    """A model's config and files. With only a copy of `config.json`, the other fields keep their defaults."""

    config: dict[str, Any]
    has_chat_template: bool | None = None
    files: Sequence[str] = ()
    checkpoint: Checkpoint | None = None

    @property
    def architecture(self) -> Architecture | None:
        """The model's modules and tensors. The first call may ask the Hub for headers, or start transformers."""
        return self._found if isinstance(self._found, Architecture) else None

    @property
    def exact_architecture(self) -> Architecture | None:
        return self.architecture if self.architecture and self.architecture.exact else None

    @property
    def why_unknown(self) -> str:
        """A clause that says why there is no `architecture`."""
        return self._found if isinstance(self._found, str) else ""

    @cached_property
    def _found(self) -> Architecture | str:
        try:
            return find_architecture(self.config, self.checkpoint)
        except UnknownArchitecture as cause:
            return str(cause)


def model_facts(folder: Path, *, weights: bool) -> ModelFacts:
    """Inspect a model folder, and its weights if `weights`. Raises RuleViolation if transformers cannot load it."""
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        message = f"{display_path(folder)} contains an adapter, not a full model."
        raise RuleViolation(MODEL_WHOLE.fail(message, fix="Merge it into its base first, with `expspec merge`."))
    missing = [] if (folder / "config.json").is_file() else ["config.json"]
    missing += [] if any((folder / name).is_file() for name in _TOKENIZERS) else ["tokenizer"]
    missing += ["safetensors weights"] if weights and not any(folder.glob("*.safetensors")) else []
    if missing:
        raise RuleViolation(MODEL_WHOLE.fail(f"{display_path(folder)} has no {join_words(missing)}."))
    if weights:
        read_headers(folder)
    tokenizer = folder / "tokenizer_config.json"
    inline = tokenizer.is_file() and bool(read_config(tokenizer).get("chat_template"))
    return ModelFacts(read_config(folder / "config.json"), inline or any(folder.glob("chat_template*")))


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(decode(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "msg", "not text")
        place = {"file": display_path(path), "line": getattr(error, "lineno", None)}
        raise RuleViolation(
            MODEL_WHOLE.fail(f"Cannot read {path.name}: {cause}.", fix="Restore the file.", **place)
        ) from None
    if not isinstance(config, dict):
        raise RuleViolation(
            MODEL_WHOLE.fail(f"{path.name} is not a JSON object.", fix="Restore it.", file=display_path(path))
        )
    return config
