"""The tensors of each language model family, described by how it differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from expspec.models.layout import MOST_LAYERS, Builder, DamagedConfig, Decoder, items, size

_TWO_NORMS = ("input_layernorm", "post_attention_layernorm")
_FOUR_NORMS = (*_TWO_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")


@dataclass(frozen=True)
class Family:
    """A decoder family. `defaults` are the defaults of its config class that published configs rely on.

    `bias` is `qkv` if only those three projections have one, and `config` if `attention_bias` decides for all four.
    """

    defaults: Mapping[str, Any] = field(default_factory=dict)
    bias: Literal["config", "qkv", "never"] = "config"
    qk_norm: Literal["head", "whole"] | None = None
    norms: tuple[str, ...] = _TWO_NORMS
    fused: bool = False
    experts: Literal["routed", "shared", "biased"] | None = None
    hybrid: bool = False


_QWEN2 = Family({"num_key_value_heads": 32}, bias="qkv")
_QWEN3 = Family({"num_key_value_heads": 32, "head_dim": 128}, qk_norm="head")
_QWEN3_5 = Family({"num_key_value_heads": 4, "head_dim": 256}, qk_norm="head", hybrid=True)
_MISTRAL = Family({"num_key_value_heads": 8}, bias="never")
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA2 = {**_GEMMA, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_OLMO = Family(qk_norm="whole", norms=("post_attention_layernorm", "post_feedforward_layernorm"))

FAMILIES = {
    "llama": Family(),
    "granite": Family(),
    "smollm3": Family({"num_key_value_heads": 4, "tie_word_embeddings": True}),
    "mistral": _MISTRAL,
    "mixtral": replace(_MISTRAL, experts="routed"),
    "phi3": Family(bias="never", fused=True),
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "gemma": Family({**_GEMMA, "num_key_value_heads": 16}),
    "gemma2": Family(_GEMMA2, norms=_FOUR_NORMS),
    "gemma3_text": Family({**_GEMMA2, "vocab_size": 262_208}, qk_norm="head", norms=_FOUR_NORMS),
    "gpt_oss": Family({"num_key_value_heads": 8, "head_dim": 64, "attention_bias": True}, experts="biased"),
    "qwen2": _QWEN2,
    "qwen2_moe": Family({"num_key_value_heads": 16}, bias="qkv", experts="shared"),
    "qwen3": _QWEN3,
    "qwen3_moe": Family({"num_key_value_heads": 4}, qk_norm="head", experts="routed"),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, defaults={"num_key_value_heads": 2, "head_dim": 256}, experts="shared"),
}


def add_decoder(build: Builder, prefix: str, family: Family, config: Mapping[str, Any]) -> Decoder:
    """Add the embeddings, the layers and the final norm. The caller adds the LM head."""
    config = {**family.defaults, **config}
    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    layers = size(config, "num_hidden_layers", most=MOST_LAYERS)
    linear = _linear_layers(config, layers) if family.hybrid else set()
    decoder = Decoder(
        layers=layers,
        hidden=hidden,
        mlp=0,
        heads=heads,
        kv_heads=size(config, "num_key_value_heads", heads),
        head_dim=size(config, "head_dim", hidden // heads),
        vocabulary=size(config, "vocab_size"),
        norms=len(family.norms),
        qk_norm=family.qk_norm is not None,
        active_experts=size(config, "num_experts_per_tok") if family.experts else 0,
        linear_layers=len(linear),
        windowed=bool(config.get("sliding_window") and config.get("use_sliding_window", True)),
    )
    build.weight(f"{prefix}.embed_tokens", "embedding", (decoder.vocabulary, hidden))
    mlp = linear_width = 0
    for index in range(layers):
        layer = f"{prefix}.layers.{index}"
        if index in linear:
            linear_width = _linear_attention(build, f"{layer}.linear_attn", config, hidden)
        else:
            _attention(build, f"{layer}.self_attn", family, config, decoder)
        add_mlp = _experts if family.experts and _is_sparse(config, index) else _mlp
        mlp += add_mlp(build, f"{layer}.mlp", family, config, hidden)
        for name in family.norms:
            build.norm(f"{layer}.{name}", hidden)
    build.norm(f"{prefix}.norm", hidden)
    return replace(decoder, mlp=mlp // layers, linear_width=linear_width)


def _linear_layers(config: Mapping[str, Any], layers: int) -> set[int]:
    every = size(config, "full_attention_interval", 4)
    usual = ["linear_attention" if (index + 1) % every else "full_attention" for index in range(layers)]
    kinds = items(config, "layer_types", usual)
    if len(kinds) != layers:
        raise DamagedConfig("its `layer_types` do not match `num_hidden_layers`")
    return {index for index, kind in enumerate(kinds) if kind == "linear_attention"}


def _is_sparse(config: Mapping[str, Any], index: int) -> bool:
    dense = items(config, "mlp_only_layers", [])
    return index not in dense and (index + 1) % size(config, "decoder_sparse_step", 1) == 0


def _attention(build: Builder, name: str, family: Family, config: Mapping[str, Any], decoder: Decoder) -> None:
    hidden, queries, keys = decoder.hidden, decoder.heads * decoder.head_dim, decoder.kv_heads * decoder.head_dim
    all_biased = family.bias == "config" and bool(config.get("attention_bias"))
    bias = all_biased or (family.bias == "qkv" and bool(config.get("qkv_bias", True)))
    if family.experts == "biased":
        build.add(name, "other", sinks=(decoder.heads,))
    if family.fused:
        build.linear(f"{name}.qkv_proj", hidden, queries + 2 * keys)
    else:
        # The hybrids' query projection also yields a gate for the output.
        build.linear(f"{name}.q_proj", hidden, queries * (2 if family.hybrid else 1), bias)
        build.linear(f"{name}.k_proj", hidden, keys, bias)
        build.linear(f"{name}.v_proj", hidden, keys, bias)
    build.linear(f"{name}.o_proj", queries, hidden, all_biased)
    if family.qk_norm:
        build.norm(f"{name}.q_norm", decoder.head_dim if family.qk_norm == "head" else queries)
        build.norm(f"{name}.k_norm", decoder.head_dim if family.qk_norm == "head" else keys)


def _linear_attention(build: Builder, name: str, config: Mapping[str, Any], hidden: int) -> int:
    """Add a gated delta rule, and return the width of its values."""
    heads, head_dim = size(config, "linear_num_value_heads"), size(config, "linear_value_head_dim")
    values = heads * head_dim
    mixed = 2 * size(config, "linear_num_key_heads") * size(config, "linear_key_head_dim") + values
    build.add(name, "other", dt_bias=(heads,), A_log=(heads,))
    build.weight(f"{name}.conv1d", "convolution", (mixed, 1, size(config, "linear_conv_kernel_dim", 4)))
    build.norm(f"{name}.norm", head_dim)
    for part, outputs in {"qkv": mixed, "z": values, "b": heads, "a": heads}.items():
        build.linear(f"{name}.in_proj_{part}", hidden, outputs)
    build.linear(f"{name}.out_proj", values, hidden)
    return values


def _mlp(build: Builder, name: str, family: Family, config: Mapping[str, Any], hidden: int) -> int:
    width = size(config, "intermediate_size")
    if family.fused:
        build.linear(f"{name}.gate_up_proj", hidden, 2 * width)
        build.linear(f"{name}.down_proj", width, hidden)
    else:
        build.gated_mlp(name, hidden, width, bool(config.get("mlp_bias")))
    return width


def _experts(build: Builder, name: str, family: Family, config: Mapping[str, Any], hidden: int) -> int:
    """Add a mixture of experts, which transformers stacks into two tensors, and return the width that is active."""
    experts = size(config, "num_experts" if "num_experts" in config else "num_local_experts")
    width = size(config, "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size")
    active = width * size(config, "num_experts_per_tok")
    if family.experts == "biased":
        build.weight(f"{name}.router", "router", (experts, hidden), bias=True)
        build.add(
            f"{name}.experts",
            "experts",
            gate_up_proj=(experts, hidden, 2 * width),
            gate_up_proj_bias=(experts, 2 * width),
            down_proj=(experts, width, hidden),
            down_proj_bias=(experts, hidden),
        )
        return active
    build.weight(f"{name}.gate", "router", (experts, hidden))
    build.add(
        f"{name}.experts", "experts", gate_up_proj=(experts, 2 * width, hidden), down_proj=(experts, hidden, width)
    )
    if family.experts == "shared":
        shared = size(config, "shared_expert_intermediate_size")
        build.gated_mlp(f"{name}.shared_expert", hidden, shared)
        build.linear(f"{name}.shared_expert_gate", hidden, 1)
        active += shared
    return active
