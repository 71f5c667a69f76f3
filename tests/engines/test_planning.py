import json

import pytest

from expspec import api
from expspec.plan.engine import engine_requirements
from support.cli import expspec
from support.engines import QLORA


def configure(project, **values):
    project.write("base/config.json", json.dumps(json.loads((project / "base/config.json").read_text()) | values))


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
