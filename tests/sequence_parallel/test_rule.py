import json

import pytest

from support.cli import SHARED, needs_shared
from support.engines import QLORA

ULYSSES = {"target.strategy": "zero3", "target.devices_per_node": 2, "target.sequence_parallel": 2}
RULE = "sequence-parallel-supported"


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
        ("sft", {}, {"full_attention_interval": 2}, "1 of the model's 2 layers"),
        ("sft", {}, {"sliding_window": 512}, "window of 512"),
        ("sft", {}, {"vision_config": {"depth": 1}}, "vision tower"),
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


@needs_shared("public/model_configs/Qwen3.5-27B")
def test_ulysses_is_refused_for_qwen35_from_a_copy_of_its_config(project):
    project.write("qwen.json", (SHARED / "public/model_configs/Qwen3.5-27B/config.json").read_bytes())
    target = {"target.device": "H100", "target.devices_per_node": 4, "target.sequence_parallel": 4}
    changes = ULYSSES | QLORA | remote("qwen.json") | target | {"train.batch_size": 1, "train.precision": "bf16-mixed"}
    [finding] = project.validate("sft", changes, "--offline").findings("fail")
    assert finding["rule"] == RULE
    assert finding["message"].startswith("48 of the model's 64 layers use linear attention")
