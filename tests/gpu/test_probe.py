"""A probe on this machine's GPUs."""

import pytest

from support import fake_cuda
from support.probing import probe

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_probe_finds_signal(project, machine, strategy):
    spec = machine.spec(project, "grpo", {"target.strategy": strategy})
    result = probe(spec, "--groups", 4, before="" if machine.is_real else fake_cuda.INSTALL)
    assert (result.code, fake_cuda.faults(result.err)) == (0, []), result.text
    assert result.json["probe"]["groups_with_signal"] == result.json["probe"]["made_up_answers"]["empty"]["groups"] == 4
