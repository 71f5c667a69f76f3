"""What the job checks, sets and measures of its devices."""

import json

import pytest

from expspec import api
from expspec.plan.hardware.gpu_check import Found, judge_gpus
from expspec.plan.hardware.gpus import GIB, gpu_named
from expspec.runtime import prepare
from support.cli import expspec
from support.models import QWEN3_8B
from support.record import read_record
from support.runs import at_step, train

H100 = Found("NVIDIA H100 80GB HBM3", 85_029_158_912, (9, 0))
SLICE = Found("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 10 * GIB, (9, 0))
A100 = Found("NVIDIA A100-SXM4-80GB", 85_097_971_712, (8, 0))
NO_CUDNN = {"target.cudnn_attention": False, "train.steps": 2}
TWO_RANKS = {"target.devices_per_node": 2}


@pytest.mark.parametrize(
    ("found", "here", "problem"),
    [
        ([H100], 1, None),
        ([H100] * 8, 4, None),
        ([H100, H100, A100], 2, None),
        ([H100] * 2, 4, "needs 4 H100s on this machine, and torch sees 2 GPUs"),
        ([H100, A100], 2, "GPU 1 is NVIDIA A100"),
        ([SLICE], 1, "has 10.0 GiB"),
    ],
)
def test_gpus_present(found, here, problem):
    finding = judge_gpus(gpu_named("H100"), found, here)
    assert finding.status == ("fail" if problem else "pass")
    assert (problem or "") in finding.message


def test_a_job_without_its_gpu_stops_before_it_trains(project):
    run = train(project.spec("sft", {"target.device": "H100"}), env={"CUDA_VISIBLE_DEVICES": ""})
    result = run.verify()
    assert (result.code, run.record.steps) == (1, [])
    assert "torch sees 0 GPUs" in result.findings("fail", "gpus-present")[0]["message"]


def test_cudnn_attention_is_off_in_every_worker_and_the_peak_is_shown(project):
    still_off = at_step(2, "import torch; assert not torch.backends.cuda.cudnn_sdp_enabled()")
    run = train(project.spec("sft", NO_CUDNN | TWO_RANKS), before=still_off)
    resident = run.verified().json["memory"]["resident"]
    observed = run.record.last("begin")["observed"]
    assert (observed["target.cudnn_attention"], observed["target.device"]) == (False, "cpu")
    assert resident["estimated"] == run.record.last("estimate")["allocated"] and resident["measured"] > 0
    assert "Peak memory" in expspec("verify", run.spec, run.folder).out


def test_one_worker_that_keeps_cudnn_attention_is_caught(project):
    deaf = "import torch\nif os.environ['RANK'] == '1': torch.backends.cuda.enable_cudnn_sdp = lambda on: None"
    result = train(project.spec("sft", NO_CUDNN | TWO_RANKS), before=deaf).verify()
    assert "target.cudnn_attention" in {finding["field"] for finding in result.findings("fail")}


def test_the_start_judges_the_micro_batch_that_was_compiled(project):
    project.write("base/config.json", json.dumps(QWEN3_8B))
    changes = {"target.device": "H100", "train.precision": "bf16-mixed", "train.activation_checkpointing": True}
    spec = project.spec("sft", changes | {"lora.rank": 8, "sft.max_tokens": 32768, "sft.packing": True})
    (project / "base").rename(project / "elsewhere")
    assert api.compile(spec, project / "bundle", offline=True).verdict == "pass"
    (project / "elsewhere").rename(project / "base")
    assert prepare.main([str(project / "bundle"), str(project / "run")]) == 0
    (event,) = [e for e in read_record(project / "run").events("finding") if e["finding"]["rule"] == "memory-fits"]
    assert "`target.micro_batch_size: 2`" in event["finding"]["fix"]
