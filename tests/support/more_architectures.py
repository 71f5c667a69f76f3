"""Tiny configs of model types that are not built in."""

# No two sizes are equal, so that a mixed-up pair shows.
SIZES = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 80, "vocab_size": 100}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GPT = {
    "n_layer": 2,
    "n_embd": 48,
    "n_head": 4,
    "n_positions": 128,
    "vocab_size": 100,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_PLAIN = {key: value for key, value in SIZES.items() if key not in ("num_key_value_heads", "intermediate_size")}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_DEEPSEEK = _ROUTED | {
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT = {"kv_lora_rank": 20, "q_lora_rank": 28, "qk_rope_head_dim": 4, "qk_nope_head_dim": 12, "v_head_dim": 10}
_LATENT |= {"num_key_value_heads": 4}
_LOCAL = {"num_local_experts": 6, "num_experts_per_tok": 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 12, "mamba_d_state": 8}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
_TOWER |= {"image_size": 32, "patch_size": 8}
_TWO_KINDS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 8}
_PER_LAYER = _TWO_KINDS | {
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 100,
    "hidden_size_per_layer_input": 6,
}

_LIKE_LLAMA = ("apertus", "arcee", "cohere", "cohere2", "ernie4_5", "exaone4", "glm4", "olmo", "phi")
_LIKE_LLAMA += ("seed_oss", "stablelm", "starcoder2", "helium")
_TEXT = {
    **dict.fromkeys(_LIKE_LLAMA, SIZES),
    "gpt2": _GPT,
    "gpt_bigcode": _GPT,
    "gptj": _GPT | {"rotary_dim": 4},
    "gpt_neox": _PLAIN | {"intermediate_size": 80},
    "bloom": {"n_layer": 2, "hidden_size": 48, "n_head": 4, "vocab_size": 100},
    "falcon": _PLAIN,
    "mpt": {"n_layers": 2, "d_model": 48, "n_heads": 4, "vocab_size": 100},
    "opt": _PLAIN | {"ffn_dim": 80, "word_embed_proj_dim": 40, "max_position_embeddings": 128},
    "deepseek_v2": SIZES | _DEEPSEEK | _LATENT,
    "deepseek_v3": SIZES | _DEEPSEEK | _LATENT,
    "glm4_moe": SIZES | _DEEPSEEK,
    "olmoe": SIZES | {"num_experts": 6, "num_experts_per_tok": 2},
    "granitemoe": SIZES | _LOCAL,
    "phimoe": SIZES | _LOCAL,
    "minimax_m2": SIZES | _LOCAL | {"head_dim": 8},
    "llama4_text": SIZES | _LOCAL | {"head_dim": 8, "intermediate_size_mlp": 56},
    "qwen3_next": SIZES
    | _ROUTED
    | _DELTA
    | {
        "num_experts": 6,
        "shared_expert_intermediate_size": 20,
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "gemma3n_text": SIZES | _PER_LAYER | {"laurel_rank": 5, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": SIZES | _PER_LAYER | {"global_head_dim": 16},
    "mamba": {"num_hidden_layers": 2, "hidden_size": 48, "vocab_size": 100, "state_size": 8},
    "bamba": SIZES | _MAMBA | {"attn_layer_indices": [1]},
    "jamba": SIZES | {"num_experts": 6, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def _both(text, vision):
    return {
        "text_config": SIZES | {"model_type": text, "head_dim": 12},
        "vision_config": _TOWER | {"model_type": vision},
    }


_VISION = {
    "llava": _both("llama", "clip_vision_model"),
    "llava_next": _both("mistral", "clip_vision_model"),
    "paligemma": _both("gemma", "siglip_vision_model") | {"projection_dim": 48},
    "mistral3": _both("mistral", "pixtral"),
}
OTHERS = {name: {"model_type": name, **config} for name, config in (_TEXT | _VISION).items()}
