import json

import pytest

from support.cli import SHARED, needs_shared
from support.engines import QLORA
from support.split_rows import config_of
from support.vision import vision_project

ULYSSES = {"target.strategy": "zero3", "target.devices_per_node": 2, "target.sequence_parallel": 2}
RULE = "sequence-parallel-supported"
HYBRID = config_of("qwen3_5_text") | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def configure(project, **values):
    project.write("base/config.json", json.dumps(json.loads((project / "base/config.json").read_text()) | values))


@pytest.mark.parametrize(
    ("method", "changes", "config", "said"),
    [
        ("grpo", {}, {}, "SFT only"),
        ("sft", {"target.strategy": "fsdp2"}, {}, "DeepSpeed only"),
        ("sft", {"target.strategy": "ddp"}, {}, "DeepSpeed only"),
        ("sft", {"target.devices_per_node": 3}, {}, "3 devices cannot form groups of 2"),
        ("sft", {"target.attention": "eager"}, {}, "eager"),
        ("sft", {"sft.loss_type": "dft"}, {}, "cross-entropy"),
        ("sft", {"trl.label_smoothing_factor": 0.1}, {}, "cross-entropy"),
        ("sft", {"sft.packing": True}, {}, "packed rows"),
        ("sft", {}, {"layer_types": ["linear_attention", "full_attention"]}, "1 of the model's 2 layers"),
        ("sft", {}, {"layer_types": ["mamba", "attention"]}, "1 of the model's 2 layers (`mamba`)"),
        ("sft", {}, {"layer_types": ["conv", "hybrid"]}, "2 of the model's 2 layers (`conv` or `hybrid`)"),
        ("sft", {}, HYBRID | {"layer_types": ["linear_attention", "indexed_attention"]}, "(`indexed_attention`)"),
        ("sft", {}, {"mamba_d_state": 16}, "Mamba or other recurrent layers"),
        ("sft", {}, {"attention_chunk_size": 512}, "chunks of 512"),
        ("sft", {"trl.model_init_kwargs": {"use_kernels": True}}, HYBRID, "Kernels from the Hub"),
        ("sft", {}, {"full_attention_interval": 2}, "1 of the model's 2 layers"),
        ("sft", {}, {"sliding_window": 512}, "window of 512"),
        ("sft", {}, {"vision_config": {"depth": 1}}, "not known to give the right gradients for `llama`"),
    ],
)
def test_ulysses_is_refused_with_the_reason_and_an_alternative(project, method, changes, config, said):
    configure(project, **config)
    [finding] = project.validate(method, ULYSSES | changes).findings("fail", RULE)
    assert said in finding["message"]
    assert finding["field"] == "target.sequence_parallel"
    assert finding["fix"]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"sliding_window": 4096},
        {"sliding_window": 512, "use_sliding_window": False},
        {"sliding_window": 512, "layer_types": ["full_attention"] * 2},
        {"mamba_d_state": 16, "layer_types": ["attention"] * 2},
        {"attention_chunk_size": 8192},
    ],
)
def test_ulysses_is_allowed_with_full_attention(project, config):
    configure(project, **config)
    result = project.validate("sft", ULYSSES)
    assert result.code == 0
    assert RULE in result.rules("pass")


def remote(config=None):
    return {"model": {"repo": "org/model", "revision": "a" * 40, **({"config": config} if config else {})}}


def test_ulysses_waits_for_a_config_that_is_not_at_hand(project):
    result = project.validate("sft", ULYSSES | remote(), "--offline")
    assert result.code == 0
    assert RULE in result.rules("deferred")


@pytest.mark.parametrize("listed", [True, False], ids=["layers listed", "layers by default"])
def test_ulysses_is_allowed_with_gated_deltanet_and_a_vision_tower_on_text(project, listed):
    config = config_of("qwen3_5")
    if not listed:
        del config["text_config"]["layer_types"]
        config["text_config"]["num_hidden_layers"] = 8
    project.write("qwen.json", json.dumps(config))
    result = project.validate("sft", ULYSSES | remote("qwen.json"), "--offline")
    assert result.code == 0 and RULE not in result.rules("deferred")
    assert f"In {2 if listed else 6} linear-attention layers" in result.findings("pass", RULE)[0]["message"]


def test_the_linear_attention_heads_must_divide_over_the_devices(project):
    project.write("qwen.json", json.dumps(HYBRID | {"linear_num_key_heads": 3, "linear_num_value_heads": 6}))
    [finding] = project.validate("sft", ULYSSES | remote("qwen.json"), "--offline").findings("fail")
    assert finding["rule"] == "heads-split-evenly" and "3 linear-attention heads" in finding["message"]


def test_ulysses_is_refused_with_images_in_the_data(tmp_path):
    [finding] = vision_project(tmp_path / "project").validate("sft", ULYSSES).findings("fail")
    assert (finding["rule"], finding["message"][:28]) == (RULE, "The training data has images")


def test_a_vision_language_model_waits_for_data_that_is_not_at_hand(project):
    project.write("qwen.json", json.dumps(config_of("qwen3_5")))
    data = {"data.train": {"repo": "org/data", "revision": "b" * 40, "file": "a.jsonl", "sha256": "c" * 64}}
    result = project.validate("sft", ULYSSES | remote("qwen.json") | data, "--offline")
    assert "without images" in result.findings("deferred", RULE)[0]["message"]


@needs_shared("public/model_configs/Qwen3.5-27B")
def test_ulysses_is_allowed_for_qwen35_from_a_copy_of_its_config(project):
    project.write("qwen.json", (SHARED / "public/model_configs/Qwen3.5-27B/config.json").read_bytes())
    target = {"target.device": "H100", "target.devices_per_node": 4, "target.sequence_parallel": 4}
    changes = ULYSSES | QLORA | remote("qwen.json") | target | {"train.batch_size": 1, "train.precision": "bf16-mixed"}
    result = project.validate("sft", changes, "--offline")
    assert result.code == 0 and "In 48 linear-attention layers" in result.findings("pass", RULE)[0]["message"]
