"""A tiny random model of each architecture that the docs list, with a tokenizer or a processor."""

import re
import shutil

from support.cli import ROOT
from support.models import build
from support.vision import TEXT_MODEL, VISION_MODEL

_SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 320, "head_dim": 16}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 7}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 16}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
_LINEAR |= {"linear_value_head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_HYBRID = _LINEAR | {"rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "num_heads": 2}
_QWEN3_VISION = _QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 8}

# For each model type, what its language model has beyond the common sizes, and its vision tower.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "phi3", "granite", "smollm3", "olmo2", "olmo3"), ({}, None)),
    **dict.fromkeys(("qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"), ({}, None)),
    **dict.fromkeys(("mixtral", "gpt_oss"), (_LOCAL, None)),
    "qwen2_moe": (_SHARED, None),
    "qwen3_moe": (_EXPERTS, None),
    "qwen3_5_text": (_HYBRID, None),
    "qwen3_5_moe_text": (_HYBRID | _SHARED, None),
    "qwen2_vl": (_MROPE, {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2}),
    "qwen2_5_vl": (_MROPE, _QWEN_VISION | {"fullatt_block_indexes": [0]}),
    "qwen3_vl": (_MROPE, _QWEN3_VISION),
    "qwen3_vl_moe": (_MROPE | _EXPERTS, _QWEN3_VISION),
    "qwen3_5": (_HYBRID, _QWEN_VISION | {"num_position_embeddings": 16}),
    "qwen3_5_moe": (_HYBRID | _SHARED, _QWEN_VISION | {"num_position_embeddings": 16}),
    "gemma3": ({}, _SIGLIP | {"vision_use_head": False}),
    "idefics3": ({}, _SIGLIP),
    "smolvlm": ({"model_type": "llama"}, _SIGLIP),
}


def listed_in_the_docs():
    page = (ROOT / "docs/memory.md").read_text()
    return {
        name
        for row in re.findall(r"^\| (?:Llama|Qwen|Gemma|Smol)[\w ]* \| (`.*)", page, re.M)
        for name in re.findall(r"`(\w+)`", row)
    }


def make(model_type, folder):
    """A model type whose processor needs torchvision needs it here too."""
    import torch

    text, vision = ARCHITECTURES[model_type]
    config = {"model_type": model_type, **_SIZES, **text}
    if vision is None:
        shutil.copytree(
            TEXT_MODEL, folder, ignore=shutil.ignore_patterns("config.json", "generation*", "*.safetensors")
        )
    else:
        config = {"model_type": model_type, "text_config": _SIZES | text, "vision_config": vision}
        config |= _save_processor(model_type, folder)
    torch.manual_seed(0)
    model = build(config, "cpu")
    for parameter in model.parameters():  # Gemma 3's projector starts as zeros, through which nothing would learn
        if parameter.ndim > 1 and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(folder)


def _save_processor(model_type, folder):
    """Returns what the model's config must say to match it."""
    import transformers as t

    if model_type in ("idefics3", "smolvlm"):
        processor = t.AutoProcessor.from_pretrained(VISION_MODEL)
        if model_type == "smolvlm":
            images = t.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
            parts = (images, processor.tokenizer, t.SmolVLMVideoProcessor())
            processor = t.SmolVLMProcessor(*parts, image_seq_len=4, chat_template=processor.chat_template)
        processor.save_pretrained(folder)
        return {"scale_factor": 2, "image_token_id": processor.tokenizer.convert_tokens_to_ids("<image>")}
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokenizer = t.AutoTokenizer.from_pretrained(VISION_MODEL, extra_special_tokens=names)
    start, end, image, video = tokenizer.convert_tokens_to_ids(list(names.values()))
    template = (VISION_MODEL / "chat_template.jinja").read_text()
    if model_type == "gemma3":
        images = t.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        options = {"chat_template": template.replace("<image>", "<boi>"), "image_seq_length": 4}
        t.Gemma3Processor(images, tokenizer, **options).save_pretrained(folder)
        return {"mm_tokens_per_image": 4, "boi_token_index": start, "eoi_token_index": end, "image_token_index": image}
    is_older = model_type.startswith("qwen2")
    images = t.Qwen2VLImageProcessor(patch_size=14 if is_older else 16, min_pixels=56 * 56, max_pixels=64 * 64)
    videos = t.Qwen2VLVideoProcessor() if is_older else t.Qwen3VLVideoProcessor()
    kind = {"qwen2_vl": t.Qwen2VLProcessor, "qwen2_5_vl": t.Qwen2_5_VLProcessor}.get(model_type, t.Qwen3VLProcessor)
    kind(
        images, tokenizer, videos, chat_template=template.replace("<image>", "<boi><|image_pad|><eoi>")
    ).save_pretrained(folder)
    return {
        "image_token_id": image,
        "video_token_id": video,
        "vision_start_token_id": start,
        "vision_end_token_id": end,
    }
