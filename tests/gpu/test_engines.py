"""Each engine on up to two GPUs."""

import pytest

from support.engines import DEAD, QLORA, SHARDED, STRATEGIES, observed, tensors

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("changes", [{}, {"lora": {}}, QLORA], ids=["full", "lora", "qlora"])
@pytest.mark.parametrize("method", ["sft", "grpo"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_verifies(project, machine, strategy, method, changes):
    changes = changes | {"target.strategy": strategy, "train.steps": 2, "train.save_every": 1}
    run = machine.train(machine.spec(project, method, changes))
    assert run.verified().json["updates"] == {"steps": 2, "applied": 2, "effective": 2}
    assert observed(run)["target.strategy"] == strategy
    assert {str(tensor.dtype) for tensor in tensors(run.folder / "model").values()} == {"torch.float32"}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_dead_run_is_stopped(project, machine, strategy):
    result = machine.train(machine.spec(project, "grpo", DEAD | {"target.strategy": strategy})).verify()
    assert (result.code, result.json["updates"]) == (1, {"steps": 2, "applied": 2, "effective": 0})


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_steps_that_fp16_skips_are_not_applied(project, machine, strategy):
    changes = {"target.strategy": strategy, "train.precision": "fp16-mixed", "train.steps": 12}
    run = machine.train(machine.spec(project, "sft", changes))
    run.verified()
    assert all(step.applied == step.moved for step in run.record.steps)


@pytest.mark.parametrize("strategy", SHARDED[1:])
def test_ulysses_verifies(project, machine, strategy):
    run = machine.train(machine.spec(project, "sft", {"target.strategy": strategy, "target.sequence_parallel": 2}))
    run.verified()
    assert observed(run)["target.sequence_parallel"] == 2
