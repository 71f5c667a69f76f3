"""How each layer of a model mixes tokens, as far as its config.json says."""

from collections.abc import Mapping
from typing import Any

from expspec.models.layout import text_config

Config = Mapping[str, Any]

LINEAR = "linear_attention"
GATED_DELTANET = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "olmo_hybrid")
"""The model types whose linear attention is Gated DeltaNet, and whose other layers are ordinary attention."""

# Configs without `layer_types` show a recurrent or convolutional layer only by its settings.
_RECURRENT_KEYS = ("mamba_", "ssm_", "linear_attn_", "linear_conv_", "conv_L_cache", "conv_kernel", "lru_width")
_RECURRENT_TYPES = ("mamba", "rwkv", "xlstm", "zamba", "jamba", "bamba", "recurrent_gemma", "minimax_text")


def family(config: Config) -> str:
    """The model type, which is the same here for a vision-language model and for its language model alone."""
    return str(config.get("model_type")).removesuffix("_text")


def layer_types(config: Config) -> list[str]:
    """Each layer's type, or nothing if the config does not say. Hybrid models may give only an interval."""
    text = text_config(config)
    if isinstance(listed := text.get("layer_types"), list):
        return [str(kind) for kind in listed]
    interval = text.get("full_attention_interval", 4 if family(config) in GATED_DELTANET else None)
    depth = text.get("num_hidden_layers")
    if isinstance(interval, int) and isinstance(depth, int) and interval > 0 and depth < 2**16:
        return [LINEAR if (index + 1) % interval else "full_attention" for index in range(depth)]
    return []


def gated_deltanet_layers(config: Config) -> int:
    return layer_types(config).count(LINEAR) if family(config) in GATED_DELTANET else 0


def has_unlisted_recurrence(config: Config) -> bool:
    """Whether a config that lists no layer types belongs to a model with recurrent layers, such as Mamba's."""
    if layer_types(config) or family(config) in GATED_DELTANET:
        return False
    return family(config).startswith(_RECURRENT_TYPES) or any(
        key.startswith(_RECURRENT_KEYS) for key in text_config(config)
    )


def sliding_window(config: Config) -> int | None:
    """The window of the layers that have one."""
    text, layers = text_config(config), layer_types(config)
    window = text.get("sliding_window", 4096 if family(config) == "gemma3" else None)
    slides = "sliding_attention" in layers if layers else text.get("use_sliding_window", True)
    return window if slides and isinstance(window, int) else None
