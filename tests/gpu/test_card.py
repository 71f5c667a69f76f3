"""What expspec believes of this machine's GPU."""

import pytest

from expspec.plan.hardware.gpus import gpu_named

pytestmark = pytest.mark.gpu


def test_the_table_agrees_with_this_gpu(machine):
    if (gpu := gpu_named(machine.name)) is None:
        pytest.skip(f"{machine.name} is not in the table")
    assert gpu.capability == machine.capability
    assert gpu.memory == pytest.approx(machine.memory, rel=0.08)


def test_another_gpu_is_refused(project, machine):
    other = {"target.device": "Z9000", "target.gpu": {"memory_gib": 8, "compute_capability": 9.0}}
    assert "gpus-present" in machine.train(machine.spec(project, "sft", other)).verify().rules("fail")
