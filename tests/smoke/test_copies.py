"""Shrinking architectures: each copy runs, is small, and has the real model's modules."""

import json
import re
import shutil

import pytest
import torch
import transformers

from expspec import api
from expspec.core.errors import RuleViolation
from expspec.runtime.smoke.copies import write_copy
from expspec.runtime.smoke.narrowing import candidates
from support.cli import ROOT
from support.models import build
from support.vision import VISION_MODEL

SHALLOW = {"num_hidden_layers": 2, "vocab_size": 320, "pad_token_id": 0, "bos_token_id": 7, "eos_token_id": 1}
_FACTORS = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48, "original_max_position_embeddings": 4096}
# transformers' default sizes are those of a real model of each family.
FAMILIES = {
    "qwen3_moe": {},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "phi3": {"max_position_embeddings": 131072, "rope_parameters": {"rope_type": "longrope", **_FACTORS}},
    "deepseek_v3": {"first_k_dense_replace": 1},
    "bamba": {"attn_layer_indices": [1]},
}


def spec_on(**target):
    return api.load(ROOT / "specs/quickstart.yaml", overrides={"target": target}).spec


def modules(config):
    return [name for name, _ in build(config).named_modules()]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_copy_keeps_every_module_name_and_token(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type, **SHALLOW, **FAMILIES[model_type]).save_pretrained(tmp_path / "real")
    assert write_copy(tmp_path / "real", tmp_path / "copy", spec_on(device="cpu")) < 1e6
    real, copy = (transformers.AutoConfig.from_pretrained(tmp_path / name).to_dict() for name in ("real", "copy"))
    assert real["hidden_size"] >= 2048 and (copy["hidden_size"], copy["vocab_size"]) == (32, 320)
    assert modules(copy) == modules(real)


def test_a_vision_model_is_tried_on_an_image_and_keeps_its_processor(tmp_path):
    real = shutil.copytree(VISION_MODEL, tmp_path / "real", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((real / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    config["text_config"] |= {"hidden_size": 4096, "num_attention_heads": 32, "head_dim": 128}
    config["vision_config"] |= {"hidden_size": 1152, "num_attention_heads": 16, "intermediate_size": 4304}
    (real / "config.json").write_text(json.dumps(config))
    assert write_copy(real, tmp_path / "copy", spec_on(device="cpu"), with_images=True) < 1e5
    assert {file.name for file in (tmp_path / "copy").iterdir()} == {file.name for file in VISION_MODEL.iterdir()}
    assert "quantization_config" not in (tmp_path / "copy/config.json").read_text()
    config["scale_factor"] = 4  # the processor then gives another number of image tokens than the model
    (real / "config.json").write_text(json.dumps(config))
    with pytest.raises(RuleViolation) as raised:
        write_copy(real, tmp_path / "other", spec_on(device="cpu"), with_images=True)
    assert [(f.rule, f.status) for f in raised.value.findings] == [("model-can-be-shrunk", "unverified")]


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_narrow_qwen_vl_takes_patches(model_type):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    tokens = {"image_token_id": 11, "vision_start_token_id": 10, "vision_end_token_id": 12, "video_token_id": 13}
    real = transformers.AutoConfig.for_model(model_type, text_config=SHALLOW | rope, **tokens)
    model = build(next(candidates(real.to_dict(), spec_on(device="cpu"))), "cpu").float()
    ids, patches = torch.tensor([[10, 11, 12, 20]]), torch.rand(4, 6 * real.vision_config.patch_size**2)
    images = {
        "pixel_values": patches,
        "image_grid_thw": torch.tensor([[1, 2, 2]]),
        "mm_token_type_ids": (ids == 11).int(),
    }
    assert model(ids, **images).logits.shape == (1, 4, 320) and model.num_parameters() < 1e6


@pytest.mark.parametrize(
    ("target", "shards"), [({}, 1), ({"sequence_parallel": 4}, 4), ({"vllm": {"tensor_parallel": 8}}, 8)]
)
def test_on_gpus_a_head_keeps_its_size_and_the_heads_divide(target, shards):
    real = transformers.AutoConfig.for_model("qwen3", num_key_value_heads=8).to_dict()
    narrow = next(candidates(real, spec_on(device="H100", **target)))
    assert (narrow["hidden_size"], narrow["head_dim"], narrow["num_key_value_heads"]) == (256, 128, shards)
    assert narrow["num_attention_heads"] % shards == 0


def test_a_config_that_transformers_cannot_read_fails_the_job(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "not_yet_released"}')
    with pytest.raises(RuleViolation, match=re.escape(transformers.__version__)) as raised:
        write_copy(tmp_path, tmp_path / "copy", spec_on(device="cpu"))
    assert raised.value.findings[0].status == "fail"
