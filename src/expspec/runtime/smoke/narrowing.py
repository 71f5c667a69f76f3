"""Narrowing a model's config. The vocabulary and the depth stay, so every token and every module name still exists."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

from expspec.spec.model import Spec

Config = dict[str, Any]

_HIDDEN = ("hidden_size", "d_model", "n_embd", "embed_dim")
_WIDTH = re.compile(r"(.*_)?(hidden_size|hidden_dim|embed_dim|embed_proj_dim|embedding_size)|d_model|n_embd|lru_width")
_MAY_BE_THE_WIDTH = re.compile(r"(.*_)?(output_dim|input_dim|projection_dim|block_dim|conv_dim)")
_INNER = re.compile(r".*(intermediate_size|ffn_dim|ffn_hidden_size|ff_dim|mlp_dim).*|n_inner|d_ff|q_lora_rank")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "num_global_key_value_heads")
_AT_MOST = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k"), 2),
    **dict.fromkeys(("n_group", "topk_group", "mamba_n_groups", "n_groups"), 1),
    **dict.fromkeys(("mamba_d_state", "state_size", "ssm_state_size", "mamba_chunk_size", "chunk_size"), 16),
    "hidden_size_per_layer_input": 2,
}
_CPU_WIDTH, _CPU_HEAD, _GPU_WIDTH = 32, 16, 256


def candidates(config: Config, spec: Spec) -> Iterator[Config]:
    """Narrow versions of a config, the cheapest first. Later ones change less, for architectures that refuse it.

    On GPUs a head keeps its size, on which attention kernels depend, and the heads divide over the devices.
    """
    target, text = spec.target, _text(config)
    on_cpu = target.device == "cpu" and target.vllm is None
    width = _CPU_WIDTH if on_cpu else _GPU_WIDTH
    if (_first(text, _HIDDEN) or 0) <= 2 * _CPU_WIDTH:
        yield config
        return
    shards = math.lcm(target.sequence_parallel, target.vllm.tensor_parallel if target.vllm else 1)
    heads = math.lcm(shards, 2) if (_first(text, _HEADS) or 2) % 2 == 0 else max(shards, 2)
    head = _head_size(text)
    choices = [(width, _CPU_HEAD)] if on_cpu else []
    for hidden, size in dict.fromkeys([*choices, (width, head), (heads * head, head)]):
        narrow = copy.deepcopy(config)
        _narrow(narrow, _text(narrow), _first(text, _HIDDEN) or 0, hidden, heads, size, shards)
        yield narrow


def _narrow(section: Config, text: Config, text_width: int, width: int, heads: int, head: int, shards: int) -> None:
    """Narrow one section in place, and those inside it: the text model, a vision tower, a projector."""
    old_width, old_heads, old_head = _first(section, _HIDDEN), _first(section, _HEADS), _head_size(section)
    for key, value in section.items():
        if not isinstance(key, str):  # the numbers of `id2label`
            continue
        if isinstance(value, dict):
            _narrow(value, text, text_width, width, heads, head, shards)
        elif _INNER.fullmatch(key):
            section[key] = _at_most(value, max(width, 64))
        elif key in _AT_MOST:
            section[key] = _at_most(value, _AT_MOST[key])
        elif _WIDTH.fullmatch(key) or (_MAY_BE_THE_WIDTH.fullmatch(key) and value in (old_width, text_width)):
            section[key] = _at_most(value, width)
    if old_heads and old_width:
        is_text = section is text
        _set(section, _HEADS, min(old_heads, heads if is_text else max(2, shards)))
        new_heads = _first(section, _HEADS) or 1
        for key in _KV_HEADS:
            if _is_size(section.get(key)):
                section[key] = new_heads if section[key] == old_heads else min(section[key], shards)
        _set(section, ("head_dim",), min(old_head, head) if is_text else min(old_width, width) // new_heads)
        _fit_rope(section, old_head, _head_size(section))
    _narrow_recurrent_layers(section, heads, head)


def _fit_rope(section: Config, old: int, new: int) -> None:
    """Scale what is counted in a head's dimensions."""
    if _is_size(section.get("rotary_dim")):
        section["rotary_dim"] = max(2, section["rotary_dim"] * new // old)
    rope = section.get("rope_parameters")
    if not isinstance(rope, dict) or new == old:
        return
    if parts := rope.get("mrope_section"):
        total = sum(parts) * new // old
        share = total // len(parts)
        rope["mrope_section"] = [total - share * (len(parts) - 1), *[share] * (len(parts) - 1)]
    for key in ("short_factor", "long_factor"):
        if factors := rope.get(key):
            rope[key] = [factors[index * old // new] for index in range(len(factors) * new // old)]


def _narrow_recurrent_layers(section: Config, heads: int, head: int) -> None:
    """Linear attention and Mamba, whose heads must add up to a multiple of the width."""
    if keys := _first(section, ("linear_num_key_heads",)):
        values_per_key = min(2, section["linear_num_value_heads"] // keys)
        section["linear_num_key_heads"] = min(keys, heads)
        section["linear_num_value_heads"] = min(keys, heads) * values_per_key
        if head == _CPU_HEAD:
            _set(section, ("linear_key_head_dim", "linear_value_head_dim"), head)
    inner = (_first(section, _HIDDEN) or 0) * (_first(section, ("mamba_expand", "expand")) or 2)
    _set(section, ("mamba_d_ssm",), inner)
    _set(section, ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads"), heads)
    _set(section, ("mamba_d_head", "mamba_head_dim", "mamba_headdim"), inner // heads)
    if section.get("model_type") == "mamba2":
        section["head_dim"] = inner // section["num_heads"]


def _text(config: Config) -> Config:
    sections = (config.get(name) for name in ("text_config", "llm_config", "language_config"))
    return next((section for section in sections if isinstance(section, dict)), config)


def _head_size(section: Config) -> int:
    return _first(section, ("head_dim",)) or (_first(section, _HIDDEN) or 1) // (_first(section, _HEADS) or 1) or 1


def _first(section: Config, keys: tuple[str, ...]) -> int | None:
    return next((section[key] for key in keys if _is_size(section.get(key))), None)


def _set(section: Config, keys: tuple[str, ...], value: int) -> None:
    """Set those of the keys that the section has."""
    section.update({key: value for key in keys if _is_size(section.get(key))})


def _at_most(value: Any, limit: int) -> Any:
    if isinstance(value, list):  # one for each layer
        return [_at_most(item, limit) for item in value]
    return min(value, limit) if _is_size(value) else value


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0
