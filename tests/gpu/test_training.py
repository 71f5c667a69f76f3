"""Each kind of training, on a GPU and on the stand-in for one."""

import pytest

from support import fake_cuda, runs
from support.agents import CHANGES, STAIRS, tasks
from support.engines import QLORA, observed
from support.gpu import Machine
from support.project import pairs, prompts
from support.runs import killed_at
from support.teachers import TEACHERS, with_teachers
from support.vision import vision_project

TWO_STEPS = {"train.steps": 2}
UPDATES = {"steps": 2, "applied": 2, "effective": 2}
EVALUATED = {"data.eval": {"path": "held.jsonl"}}


# A GPU draws other random numbers, with which all episodes of a group may end alike. They never say the same.
WORDING = """
import zlib
def wording(completions, **_):
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]
"""


def as_agent(project):
    project.write("stairs.py", STAIRS)
    project.write("wording.py", WORDING)
    project.rows("tasks.jsonl", tasks())
    changes = {path: value for path, value in CHANGES.items() if path != "trl.pad_to_multiple_of"}
    return changes | {"grpo.shaping": {"credit": "step"}, "grpo.rewards": [{"function": "wording.py:wording"}]}


def assert_trained(run, machine):
    result = run.verified()
    assert result.json["updates"] == UPDATES
    assert result.findings("pass", "gpus-present")
    assert observed(run)["target.device"] == machine.name.upper()
    assert result.json["memory"]["allocated"]["measured"] > 0


def test_sft_is_evaluated_killed_and_resumed(project, either):
    project.rows("held.jsonl", pairs(40)[32:])
    spec = either.spec(project, "sft", TWO_STEPS | EVALUATED | {"train.save_every": 1})
    assert len(either.train(spec, before=killed_at(2)).record.steps) == 2
    assert_trained(either.train(spec, resume=True), either)


def test_grpo_with_a_reference_model_is_evaluated(project, either):
    project.rows("held.jsonl", prompts(20)[16:])
    changes = TWO_STEPS | EVALUATED | {"grpo.kl_beta": 0.05, "eval.temperature": 1}
    assert_trained(either.train(either.spec(project, "grpo", changes)), either)


def test_qlora(project, either):
    assert_trained(either.train(either.spec(project, "sft", TWO_STEPS | QLORA)), either)


def test_an_agent(project, either):
    assert_trained(either.train(either.spec(project, "grpo", as_agent(project))), either)


def test_teachers(project, either):
    assert_trained(either.train(either.spec(with_teachers(project), "grpo", TWO_STEPS | TEACHERS)), either)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_images(tmp_path, machine, method):
    project = vision_project(tmp_path / "project")
    assert_trained(machine.train(machine.spec(project, method, TWO_STEPS)), machine)


@pytest.mark.gpu
def test_the_command_launches_the_job(project, machine):
    run = machine.launch(machine.spec(project, "grpo", TWO_STEPS | {"lora": {}}))
    assert run.codes == [0], run.log
    assert_trained(run, machine)


MIXES = """
import torch
from accelerate import Accelerator
gpu, host = torch.ones(2, device=Accelerator().device), torch.ones(2)
gpu + host.to(gpu.device), gpu.cpu() + host, gpu * host.sum(), gpu[host.long()], gpu.cpu().numpy()
print("healthy so far", flush=True)
gpu + host
host[gpu.long()]
gpu.numpy()
"""


def test_the_stand_in_reports_what_cuda_refuses_and_nothing_else(tmp_path):
    log = tmp_path / "log"
    assert runs.in_ranks(fake_cuda.INSTALL + MIXES, log) == [0], log.read_text()
    healthy, rest = log.read_text().split("healthy so far")
    assert fake_cuda.faults(healthy) == []
    assert [fault.split()[2] for fault in fake_cuda.faults(rest)] == ["__getitem__", "add", "numpy()"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["teachers", "agent"])
def test_two_ranks_hand_only_gpu_tensors_to_collectives(project, kind):
    machine = Machine(fake_cuda.NAME, fake_cuda.MEMORY, fake_cuda.CAPABILITY, count=2, is_real=False)
    changes = TEACHERS | {"grpo.dynamic_sampling": {}} if kind == "teachers" else as_agent(project)
    assert_trained(machine.train(machine.spec(with_teachers(project), "grpo", changes | TWO_STEPS)), machine)
