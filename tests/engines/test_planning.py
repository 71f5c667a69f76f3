import json

import pytest

from expspec import api
from expspec.plan.engine import engine_requirements
from support.cli import SHARED, expspec, needs_shared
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


@pytest.mark.parametrize(
    ("strategy", "optimizer", "refused"),
    [
        ("zero2", "adafactor", True),
        ("fsdp2", "adafactor", True),
        ("fsdp2", "paged_adamw_8bit", True),
        ("ddp", "adafactor", False),
        ("zero3", "adamw_8bit", False),
        ("fsdp2", "sgd", False),
    ],
)
def test_an_optimizer_that_sharding_would_change_is_refused(project, strategy, optimizer, refused):
    result = project.validate("sft", {"target.strategy": strategy, "train.optimizer": optimizer})
    assert ("engine-keeps-contract" in result.rules("fail")) == refused


@pytest.mark.parametrize(
    ("strategy", "stored", "warned"),
    [("zero2", "float32", True), ("zero2", "bfloat16", False), ("fsdp2", "float32", False)],
)
def test_deepspeed_warns_that_it_rounds_a_base_in_fp32(project, strategy, stored, warned):
    configure(project, dtype=stored)
    result = project.validate("sft", {"target.strategy": strategy, "train.precision": "bf16-mixed"})
    assert ("engine-keeps-contract" in result.rules("warn")) == warned


@pytest.mark.parametrize(
    ("changes", "packages"),
    [
        ({"target.strategy": "fsdp2"}, set()),
        ({"target.strategy": "zero2"}, {"deepspeed"}),
        (QLORA, {"bitsandbytes"}),
        ({"target.strategy": "zero3", "train.optimizer": "lion_8bit"}, {"deepspeed", "bitsandbytes"}),
    ],
)
def test_an_engine_brings_its_packages(project, changes, packages):
    required = engine_requirements(api.load(project.spec("sft", changes)).spec)
    assert required.keys() == packages
    assert all(required.values())


def test_the_strategy_changes_the_bundles_files_and_not_its_digest(project):
    digests, files = set(), {}
    for strategy in ("ddp", "fsdp2", "zero3"):
        changes = {"target.strategy": strategy, "target.devices_per_node": 2, "target.micro_batch_size": 1}
        spec = project.spec("sft", changes | {"train.max_grad_norm": 0.3, "train.precision": "bf16-mixed"})
        result = expspec("compile", spec, "--out", project / strategy, "--json").json
        digests.add(result["digest"])
        files[strategy] = set(result["files"]) & {"fsdp.json", "deepspeed.json"}
    assert len(digests) == 1
    assert files == {"ddp": set(), "fsdp2": {"fsdp.json"}, "zero3": {"deepspeed.json"}}
    config = json.loads((project / "zero3/deepspeed.json").read_text())
    assert (config["gradient_clipping"], config["gradient_accumulation_steps"]) == (0.3, 4)
    assert (config["zero_optimization"]["stage"], config["bf16"]["enabled"]) == (3, True)
    assert not config.keys() & {"optimizer", "scheduler"}
