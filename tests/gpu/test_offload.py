"""CPU offload on up to two GPUs, and the checks of this machine."""

import pytest

from support.engines import observed

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("method", "strategy", "offload"),
    [("sft", "zero2", "optimizer"), ("sft", "zero3", "all"), ("grpo", "fsdp2", "all")],
)
def test_an_offloaded_run_verifies(project, machine, method, strategy, offload):
    if not machine.is_real:
        pytest.skip("the stand-in cannot tell offloaded shards from those on its GPU")
    changes = {"target.strategy": strategy, "target.cpu_offload": offload, "train.steps": 2, "train.save_every": 1}
    run = machine.train(machine.spec(project, method, changes))
    assert run.verified().json["updates"] == {"steps": 2, "applied": 2, "effective": 2}
    assert observed(run)["target.cpu_offload"] == offload


def test_this_node_passes_its_checks(project, machine):
    run = machine.train(machine.spec(project, "sft", {"train.steps": 1}))
    statuses = {event["finding"]["rule"]: event["finding"]["status"] for event in run.record.events("finding")}
    assert [statuses[rule] for rule in ("gpus-present", "torch-supports-gpu", "host-memory-fits")] == ["pass"] * 3
