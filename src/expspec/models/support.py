"""What transformers supports for each model type, known without importing it.

`tools/model_table.py` writes the table.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Config = Mapping[str, Any]


@functools.cache
def _table() -> dict[str, frozenset[str]]:
    content = json.loads(Path(__file__).with_name("model_table.json").read_text())
    return {key: frozenset(names) for key, names in content.items()}


def is_known(config: Config) -> bool:
    """Whether transformers has a causal or vision-language model of this type."""
    return str(config.get("model_type")) in _table()["known"]


def supports(config: Config, kernel: str) -> bool:
    """False only where the model, or its language model, is known to lack the attention kernel."""
    text = config.get("text_config")
    types = {str(config.get("model_type")), str(text.get("model_type") if isinstance(text, Mapping) else "")}
    return types.isdisjoint(_table().get(f"without {kernel}", ()))


def needs_torchvision(config: Config) -> bool:
    """Whether the model's processor needs torchvision: it handles videos, or has no Pillow-only image processor."""
    return str(config.get("model_type")) in _table()["needs torchvision"]
