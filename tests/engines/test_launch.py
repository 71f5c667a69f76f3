"""Each engine through the real launch.sh, on CPU ranks."""

import os
import subprocess
import sys

import pytest

from support.cli import expspec
from support.engines import QLORA, STRATEGIES, observed, slow, spec_under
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
    [slow("ddp", 2, {}), slow("fsdp2", 2, {}), slow("zero2", 2, {}), slow("zero3", 2, {}), slow("ddp", 1, QLORA)],
    ids=[*STRATEGIES, "qlora"],
)
def test_a_bundle_rehearses_its_engine_on_cpu_ranks(project, strategy, ranks, changes):
    run = launch(spec_under(project, strategy, "sft", changes | {"train.precision": "bf16-mixed"}, ranks=ranks))
    assert run.codes == [0], run.log
    assert run.verified().json["updates"] == {"steps": 4, "applied": 4, "effective": 4}
    assert (observed(run)["target.strategy"], observed(run)["target.devices_per_node"]) == (strategy, ranks)
