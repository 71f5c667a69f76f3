"""The built-in model types, whose tensors follow from `config.json` alone.

They give what neither headers nor transformers can: the same automatic micro-batch on every machine, with or without
torch and a network, and a reference for an export's tensors. A type that is added here changes the micro-batch of
existing specs, and so their weights. Other models go through `sources/architecture.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from expspec.models import vision_encoders as towers
from expspec.models.decoders import FAMILIES, add_decoder
from expspec.models.layout import Architecture, Builder, Module, Tower, UnknownArchitecture, section, text_config


@dataclass(frozen=True)
class _VisionLanguage:
    """How to build a vision-language model.

    `family` is None if the text config gives it. With `text_may_tie`, the text config can also tie the LM head.
    """

    family: str | None
    add_tower: Callable[[Builder, Mapping[str, Any], int], Tower]
    prefix: str = "model.language_model"
    text_may_tie: bool = False


VISION_LANGUAGE = {
    "qwen2_vl": _VisionLanguage("qwen2", towers.qwen2_vl, text_may_tie=True),
    "qwen2_5_vl": _VisionLanguage("qwen2", towers.qwen2_5_vl, text_may_tie=True),
    "qwen3_vl": _VisionLanguage("qwen3", towers.qwen3_vl),
    "qwen3_vl_moe": _VisionLanguage("qwen3_moe", towers.qwen3_vl),
    "qwen3_5": _VisionLanguage("qwen3_5_text", towers.qwen3_5),
    "qwen3_5_moe": _VisionLanguage("qwen3_5_moe_text", towers.qwen3_5),
    "gemma3": _VisionLanguage("gemma3_text", towers.gemma3),
    "idefics3": _VisionLanguage(None, towers.idefics3, "model.text_model"),
    "smolvlm": _VisionLanguage(None, towers.idefics3, "model.text_model"),
}


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    """The architecture that a config describes. Raises UnknownArchitecture rather than guessing."""
    model_type, text = str(config.get("model_type")), text_config(config)
    vlm = VISION_LANGUAGE.get(model_type)
    name = (vlm.family or str(text.get("model_type", "llama"))) if vlm else model_type
    if name not in FAMILIES:
        named = config.get("model_type") is not None
        raise UnknownArchitecture(f"the architecture `{name}` is unknown" if named else "its config.json has no type")
    if vlm and vlm.family and "ForCausalLM" in str(config.get("architectures")):
        return architecture_of({**text, "model_type": name})  # TRL loads that class, which has no tower
    family, build = FAMILIES[name], Builder()
    decoder = add_decoder(build, vlm.prefix if vlm else "model", family, text)
    tied = bool(config.get("tie_word_embeddings", family.defaults.get("tie_word_embeddings")))
    tied = tied or bool(vlm and vlm.text_may_tie and text.get("tie_word_embeddings"))
    build.modules.append(Module("lm_head", "head", {"weight": (decoder.vocabulary, decoder.hidden)}, tied=tied))
    build.vision = True
    tower = vlm.add_tower(build, config, decoder.hidden) if vlm else None
    return Architecture(model_type, tuple(build.modules), decoder, tower)


def known_architecture(config: Mapping[str, Any]) -> Architecture | None:
    """The architecture, if it is a built-in one. `ModelFacts.architecture` has any other as well."""
    try:
        return architecture_of(config)
    except UnknownArchitecture:
        return None


def dimension(config: Mapping[str, Any], *keys: str) -> int | None:
    """The first of these sizes that the language model's config gives, whatever the architecture."""
    values = (text_config(config).get(key) for key in keys)
    return next((value for value in values if type(value) is int and value > 0), None)


def quantization(config: Mapping[str, Any]) -> str | None:
    """The quantization method of the saved weights, if any."""
    settings = section(config, "quantization_config")
    return str(settings.get("quant_method", "bitsandbytes")) if settings else None


def head_counts(config: Mapping[str, Any]) -> tuple[int, int] | None:
    """The numbers of query heads and of key-value heads."""
    if architecture := known_architecture(config):
        return architecture.decoder.heads, architecture.decoder.kv_heads
    heads = dimension(config, "num_attention_heads", "n_head", "n_heads")
    return None if heads is None else (heads, dimension(config, "num_key_value_heads") or heads)


def context_length(config: Mapping[str, Any]) -> int | None:
    """The model's context length, including YaRN, linear or dynamic RoPE scaling."""
    length, text = dimension(config, "max_position_embeddings", "n_positions", "seq_length"), text_config(config)
    rope = text.get("rope_parameters") or text.get("rope_scaling")
    if length is None or not isinstance(rope, Mapping):
        return length
    factor, kind = rope.get("factor"), rope.get("rope_type", rope.get("type"))
    if kind not in ("yarn", "linear", "dynamic") or not isinstance(factor, int | float) or not 1 < factor < 2**20:
        return length
    return max(length, int((dimension(rope, "original_max_position_embeddings") or length) * factor))
