"""Each engine through the real launch.sh, on CPU ranks and on GPUs."""

import os
import subprocess
import sys

import pytest

from support.cli import expspec
from support.engines import DEAD, QLORA, SHARDED, STRATEGIES, observed, slow, spec_under, tensors
from support.runs import Run


def launch(spec):
    bundle, folder = spec.with_name("bundle"), spec.with_name("run")
    compiled = expspec("compile", spec, "--out", bundle)
    assert compiled.code == 0, compiled.text
    environment = os.environ | {"EXPSPEC_PYTHON": sys.executable}
    done = subprocess.run(["bash", bundle / "launch.sh", folder], env=environment, capture_output=True, text=True)
    return Run(spec, folder, [done.returncode], done.stdout + done.stderr)


@pytest.mark.parametrize(
    ("strategy", "ranks", "changes"),
    [slow("ddp", 2, {}), slow("fsdp2", 2, {}), slow("zero2", 2, {}), ("zero3", 2, {}), slow("ddp", 1, QLORA)],
    ids=[*STRATEGIES, "qlora"],
)
def test_a_bundle_rehearses_its_engine_on_cpu_ranks(project, strategy, ranks, changes):
    run = launch(spec_under(project, strategy, "sft", changes | {"train.precision": "bf16-mixed"}, ranks=ranks))
    assert run.codes == [0], run.log
    assert run.verified().json["updates"] == {"steps": 4, "applied": 4, "effective": 4}
    assert (observed(run)["target.strategy"], observed(run)["target.devices_per_node"]) == (strategy, ranks)


@pytest.fixture
def on_gpus(project):
    """Makes a spec for up to two of this machine's GPUs, whatever their kind."""
    import torch

    card = torch.cuda.get_device_properties(0)
    target = {
        "target.device": card.name,
        "target.gpu": {"memory_gib": card.total_memory / 2**30, "compute_capability": card.major + card.minor / 10},
        "train.precision": "bf16-mixed" if card.major >= 8 else "fp32",
        "train.activation_checkpointing": True,
    }

    def make(strategy, method, changes=None):
        ranks = min(2, torch.cuda.device_count())
        if (changes or {}).get("target.sequence_parallel", 1) > ranks:
            pytest.skip("needs two GPUs")
        return spec_under(project, strategy, method, target | (changes or {}), ranks=ranks)

    return make
