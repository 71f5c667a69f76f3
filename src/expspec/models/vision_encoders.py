"""The tensors of the vision encoders and their projectors. Each function takes the model's full config."""

from collections.abc import Mapping
from typing import Any

from expspec.models.layout import MOST_LAYERS, Builder, Tower, items, section, size

_VISUAL = "model.visual"


def qwen2_vl(build: Builder, config: Mapping[str, Any], text_hidden: int) -> Tower:
    vision = section(config, "vision_config")
    hidden = size(vision, "embed_dim", 1280)
    tower = _qwen_sizes(vision, hidden, hidden * size(vision, "mlp_ratio", 4), depth=32, patch=14)
    _qwen_patches(build, vision, hidden, patch=14, bias=False)
    for block in _qwen_blocks(build, tower, norm_bias=True):
        _plain_mlp(build, f"{block}.mlp.fc1", f"{block}.mlp.fc2", hidden, tower.mlp, hidden)
    _qwen2_merger(build, tower, size(vision, "hidden_size", 3584), norm_bias=True)
    return tower


def qwen2_5_vl(build: Builder, config: Mapping[str, Any], text_hidden: int) -> Tower:
    vision = section(config, "vision_config")
    tower = _qwen_sizes(
        vision, size(vision, "hidden_size"), size(vision, "intermediate_size", 3420), depth=32, patch=14
    )
    _qwen_patches(build, vision, tower.hidden, patch=14, bias=False)
    for block in _qwen_blocks(build, tower, norm_bias=False):
        build.gated_mlp(f"{block}.mlp", tower.hidden, tower.mlp, bias=True)
    _qwen2_merger(build, tower, size(vision, "out_hidden_size", 3584), norm_bias=False)
    return tower


def qwen3_5(build: Builder, config: Mapping[str, Any], text_hidden: int) -> Tower:
    vision = section(config, "vision_config")
    hidden = size(vision, "hidden_size", 1152)
    tower = _qwen_sizes(vision, hidden, size(vision, "intermediate_size", 4304), depth=27, patch=16)
    _qwen_patches(build, vision, hidden, patch=16, bias=True)
    build.weight(f"{_VISUAL}.pos_embed", "embedding", (size(vision, "num_position_embeddings", 2304), hidden))
    for block in _qwen_blocks(build, tower, norm_bias=True):
        _plain_mlp(build, f"{block}.mlp.linear_fc1", f"{block}.mlp.linear_fc2", hidden, tower.mlp, hidden)
    _qwen3_merger(build, "merger", vision, tower, hidden)
    return tower


def qwen3_vl(build: Builder, config: Mapping[str, Any], text_hidden: int) -> Tower:
    vision, tower = section(config, "vision_config"), qwen3_5(build, config, text_hidden)
    for index in range(len(items(vision, "deepstack_visual_indexes", [8, 16, 24]))):
        _qwen3_merger(build, f"deepstack_merger_list.{index}", vision, tower, tower.hidden * tower.patches_per_token)
    return tower


def gemma3(build: Builder, config: Mapping[str, Any], text_hidden: int) -> Tower:
    vision, name = {"hidden_size": 768, "patch_size": 16, **section(config, "vision_config")}, "model.vision_tower"
    tower = _siglip(build, name, vision, max(1, _patches(vision) // size(config, "mm_tokens_per_image", 256)))
    hidden = tower.hidden
    if vision.get("vision_use_head", True):
        build.add(f"{name}.head", "other", probe=(1, 1, hidden))
        build.add(f"{name}.head.attention", "other", in_proj_weight=(3 * hidden, hidden), in_proj_bias=(3 * hidden,))
        build.linear(f"{name}.head.attention.out_proj", hidden, hidden, bias=True)
        build.norm(f"{name}.head.layernorm", hidden, bias=True)
        _plain_mlp(build, f"{name}.head.mlp.fc1", f"{name}.head.mlp.fc2", hidden, tower.mlp, hidden)
    build.add("model.multi_modal_projector", "other", mm_input_projection_weight=(hidden, text_hidden))
    build.norm("model.multi_modal_projector.mm_soft_emb_norm", hidden)
    return tower


def idefics3(build: Builder, config: Mapping[str, Any], text_hidden: int) -> Tower:
    vision = {"hidden_size": 1152, "patch_size": 32, **section(config, "vision_config")}
    tower = _siglip(build, "model.vision_model", vision, size(config, "scale_factor", 2) ** 2)
    build.linear("model.connector.modality_projection.proj", tower.hidden * tower.patches_per_token, text_hidden)
    return tower


def _plain_mlp(build: Builder, first: str, second: str, inputs: int, width: int, outputs: int) -> None:
    build.linear(first, inputs, width, bias=True)
    build.linear(second, width, outputs, bias=True)


def _qwen_sizes(vision: Mapping[str, Any], hidden: int, mlp: int, depth: int, patch: int) -> Tower:
    layers, merged = size(vision, "depth", depth, most=MOST_LAYERS), size(vision, "spatial_merge_size", 2) ** 2
    return Tower(layers, hidden, mlp, merged, merged * size(vision, "patch_size", patch) ** 2)


def _qwen_patches(build: Builder, vision: Mapping[str, Any], hidden: int, patch: int, bias: bool) -> None:
    side = size(vision, "patch_size", patch)
    shape = (hidden, size(vision, "in_channels", 3), size(vision, "temporal_patch_size", 2), side, side)
    build.weight(f"{_VISUAL}.patch_embed.proj", "convolution", shape, bias)


def _qwen_blocks(build: Builder, tower: Tower, norm_bias: bool) -> list[str]:
    """Add each block except its MLP, and return their names."""
    blocks = [f"{_VISUAL}.blocks.{index}" for index in range(tower.layers)]
    for block in blocks:
        build.norm(f"{block}.norm1", tower.hidden, norm_bias)
        build.norm(f"{block}.norm2", tower.hidden, norm_bias)
        build.linear(f"{block}.attn.qkv", tower.hidden, 3 * tower.hidden, bias=True)
        build.linear(f"{block}.attn.proj", tower.hidden, tower.hidden, bias=True)
    return blocks


def _qwen2_merger(build: Builder, tower: Tower, outputs: int, norm_bias: bool) -> None:
    name, merged = f"{_VISUAL}.merger", tower.hidden * tower.patches_per_token
    build.norm(f"{name}.ln_q", tower.hidden, norm_bias)
    _plain_mlp(build, f"{name}.mlp.0", f"{name}.mlp.2", merged, merged, outputs)


def _qwen3_merger(build: Builder, name: str, vision: Mapping[str, Any], tower: Tower, norm_width: int) -> None:
    name, merged = f"{_VISUAL}.{name}", tower.hidden * tower.patches_per_token
    build.norm(f"{name}.norm", norm_width, bias=True)
    _plain_mlp(build, f"{name}.linear_fc1", f"{name}.linear_fc2", merged, merged, size(vision, "out_hidden_size", 3584))


def _patches(vision: Mapping[str, Any]) -> int:
    return (size(vision, "image_size", 224) // size(vision, "patch_size")) ** 2


def _siglip(build: Builder, name: str, vision: Mapping[str, Any], patches_per_token: int) -> Tower:
    hidden, side = size(vision, "hidden_size"), size(vision, "patch_size")
    layers = size(vision, "num_hidden_layers", 12, most=MOST_LAYERS)
    tower = Tower(layers, hidden, size(vision, "intermediate_size", 3072), patches_per_token)
    shape = (hidden, size(vision, "num_channels", 3), side, side)
    build.weight(f"{name}.embeddings.patch_embedding", "convolution", shape, bias=True)
    build.weight(f"{name}.embeddings.position_embedding", "embedding", (_patches(vision), hidden))
    for index in range(layers):
        layer = f"{name}.encoder.layers.{index}"
        for part in ("q_proj", "k_proj", "v_proj", "out_proj"):
            build.linear(f"{layer}.self_attn.{part}", hidden, hidden, bias=True)
        build.norm(f"{layer}.layer_norm1", hidden, bias=True)
        build.norm(f"{layer}.layer_norm2", hidden, bias=True)
        _plain_mlp(build, f"{layer}.mlp.fc1", f"{layer}.mlp.fc2", hidden, tower.mlp, hidden)
    build.norm(f"{name}.post_layernorm", hidden, bias=True)
    return tower
