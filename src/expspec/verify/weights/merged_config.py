"""Comparing the config of a merged model with its base's."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding
from expspec.core.jsonio import dumps
from expspec.core.rules import Rule
from expspec.core.text import join_words
from expspec.weights.folder import CONFIG, config_of

KEEPS_CONFIG = Rule(
    "merge-keeps-config",
    reason="The right weights give wrong answers under another RoPE base, sliding window or norm epsilon.",
    fix=f"Copy the base's {CONFIG}, and keep only the changes that the adapter needs, such as a larger vocab_size.",
)

_BOOKKEEPING = re.compile(r"(.*\.)?(_\w+|transformers_version|name_or_path|unsloth_\w+)")
# Training and merging change these, and they do not change what the weights compute.
_HARMLESS = re.compile(r"(.*\.)?(dtype|use_cache|(bos|eos|pad)_token_id|\w*dropout|output_router_logits|auto_map\..*)")
_RENAMED = {"torch_dtype": "dtype", "rope_scaling": "rope_parameters", "rope_theta": "rope_parameters.rope_theta"}
_LAYER_KINDS = {"rope_theta": "full_attention", "rope_local_base_freq": "sliding_attention"}


def config_differences(merged: Path, base: Path) -> dict[str, dict[str, Any]]:
    """Each setting that differs, with its value under `base` and `merged`; a side that lacks it is left out."""
    ours, theirs = (dict(_settings(config_of(folder))) for folder in (merged, base))
    if not (ours and theirs):
        return {}
    ours, theirs = _nested_like(ours, theirs), _nested_like(theirs, ours)
    sides = {"base": theirs, "merged": ours}
    keys = [key for key in theirs | ours if ours.get(key) != theirs.get(key) and not _BOOKKEEPING.fullmatch(key)]
    return {key: {side: values[key] for side, values in sides.items() if key in values} for key in keys}


def check_config(differences: Mapping[str, Mapping[str, Any]], needed: set[str]) -> Finding:
    """Warn of the differences that change the model's output. `needed` are the keys that the adapter had to change."""
    serious = [key for key, values in differences.items() if _matters(key, values, needed)]
    described = join_words((_described(key, differences[key]) for key in serious or differences), "and", 6)
    if serious:
        return KEEPS_CONFIG.warn(f"The merged model's {CONFIG} differs from the base's: {described}.")
    if differences:
        return KEEPS_CONFIG.ok(f"{CONFIG} differs from the base's only in what a merge may change: {described}.")
    return KEEPS_CONFIG.ok(f"{CONFIG} equals the base's.")


def _matters(key: str, values: Mapping[str, Any], needed: set[str]) -> bool:
    """Most keys that only one side has are defaults, which one release of transformers writes and another omits."""
    name = key.rpartition(".")[2]
    if name in needed or _HARMLESS.fullmatch(key):
        return False
    if len(values) == 2:
        return name != "model_type" or name == key  # transformers renames the types of a model's parts
    if name == "rope_theta":
        return values.get("base", 10000) != 10000
    if name == "rope_type":
        return "vision_config." not in key
    return name == "quant_method" or (name == "sliding_window" and "base" in values)


def _settings(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The config's values by dotted path, in the spelling of transformers 5, without those that are switched off."""
    for key, value in config.items():
        name = key if "rope_parameters" in prefix else _RENAMED.get(key, key)
        if "rope_parameters" in prefix and key in ("type", "rope_type"):
            name, value = "rope_type", None if value in ("default", "mrope") else value
        elif "rope_local_base_freq" in config and key in _LAYER_KINDS:  # Gemma 3 has a RoPE for each kind of layer
            name = f"rope_parameters.{_LAYER_KINDS[key]}.rope_theta"
        elif "rope_local_base_freq" in config and key == "rope_scaling":
            name = "rope_parameters.full_attention"
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{name}.")
        elif value is not None and not (key == "sliding_window" and config.get("use_sliding_window") is False):
            yield prefix + name, value


def _nested_like(settings: dict[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """Move the language model's settings under `text_config` if the other config has them only there."""
    nested = dict.fromkeys(key for key in settings if key not in other and f"text_config.{key}" in other)
    moved = {f"text_config.{key}": settings[key] for key in nested}
    return moved | {key: value for key, value in settings.items() if key not in nested}


def _described(key: str, values: Mapping[str, Any]) -> str:
    base, merged = (dumps(values[side])[:60] if side in values else "unset" for side in ("base", "merged"))
    return f"{key} is {merged} (base: {base})"
