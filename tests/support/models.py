"""Configs of published models and of small ones, and real models built from them."""

import copy
import json

QWEN3_8B = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
QWEN3_VL_8B = {
    "model_type": "qwen3_vl",
    "text_config": QWEN3_8B | {"model_type": "qwen3_vl_text", "max_position_embeddings": 262144},
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096},
}
QWEN3_5_27B = {
    "model_type": "qwen3_5",
    "text_config": {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "vocab_size": 248320,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "vision_config": {"out_hidden_size": 5120},
}

# No two sizes are equal, so that a mixed-up pair shows.
_TEXT = {
    "num_hidden_layers": 4,
    "hidden_size": 192,
    "intermediate_size": 520,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 72}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 88}
_LOCAL = {"num_local_experts": 5, "num_experts_per_tok": 2}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
_LINEAR |= {"linear_value_head_dim": 24}
_QWEN_VISION = {"depth": 2, "hidden_size": 64, "intermediate_size": 80, "out_hidden_size": 192, "num_heads": 4}
_SIGLIP = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4}


def _text(model_type, **rest):
    return {"model_type": model_type, **_TEXT, **rest}


def _both(model_type, text, vision, **rest):
    return {"model_type": model_type, "text_config": _TEXT | text, "vision_config": vision, **rest}


SMALL = {
    **{name: _text(name) for name in ("llama", "granite", "smollm3", "mistral", "phi3", "olmo2", "olmo3")},
    **{name: _text(name) for name in ("gemma", "gemma2", "gemma3_text", "qwen2", "qwen3")},
    "llama, biased and tied": _text("llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=True, head_dim=40),
    "mixtral": _text("mixtral", **_LOCAL),
    "gpt_oss": _text("gpt_oss", **_LOCAL),
    "qwen2_moe": _text("qwen2_moe", **_SHARED, decoder_sparse_step=2),
    "qwen3_moe": _text("qwen3_moe", **_EXPERTS),
    "qwen3_moe, one dense layer": _text("qwen3_moe", **_EXPERTS, mlp_only_layers=[0]),
    "qwen3_5_text": _text("qwen3_5_text", **_LINEAR),
    "qwen3_5_moe_text": _text("qwen3_5_moe_text", **_LINEAR, **_SHARED),
    "qwen2_vl": _both("qwen2_vl", {"tie_word_embeddings": True}, {"depth": 2, "embed_dim": 64, "hidden_size": 192}),
    "qwen2_5_vl, flat": _text("qwen2_5_vl", vision_config=_QWEN_VISION, tie_word_embeddings=True),
    "qwen3_vl": _both("qwen3_vl", {}, _QWEN_VISION | {"deepstack_visual_indexes": [0]}, tie_word_embeddings=True),
    "qwen3_vl_moe": _both("qwen3_vl_moe", _EXPERTS, _QWEN_VISION),
    "qwen3_5": _both("qwen3_5", _LINEAR, _QWEN_VISION),
    "qwen3_5_moe": _both("qwen3_5_moe", _LINEAR | _SHARED, _QWEN_VISION),
    "gemma3": _both("gemma3", {}, _SIGLIP),
    "gemma3, as published": {
        "model_type": "gemma3",
        "text_config": {"num_hidden_layers": 2, "hidden_size": 2560, "intermediate_size": 10240},
        "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
    "idefics3": _both("idefics3", {}, _SIGLIP, scale_factor=4),
    "smolvlm": _both("smolvlm", {"model_type": "llama"}, _SIGLIP),
}


def build(config, device="meta", **keywords):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    with torch.device(device):
        return auto.from_config(AutoConfig.for_model(**copy.deepcopy(config)), **keywords)


def planned(project, config, changes=None, method="sft", *, text=False):
    """Validate a spec offline, for a Hub model of which only this config is at hand. The target is one H100."""
    from support.cli import expspec

    model = {"repo": "org/model", "revision": "a" * 40}
    if config is not None:
        model["config"] = project.write("config.json", json.dumps(config)).name
    usual = {"model": model, "target.device": "H100", "train.precision": "bf16-mixed"}
    spec = project.spec(method, usual | {"train.activation_checkpointing": True} | (changes or {}))
    return expspec("validate", spec, "--offline", *(() if text else ("--json",)))
