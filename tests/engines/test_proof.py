"""A job that runs under anything but the contract's engine is refused before its first step."""

import pytest

from support.engines import QLORA, slow, spec_under
from support.runs import train

FALLS_BACK_TO_DDP = "import expspec.runtime.setup.target as target; target.allow_on_cpu = lambda args: None"
NOT_QUANTIZED = "from expspec.runtime.setup.model import Model; Model._quantization = lambda *_: None"
EDITED = """
import json
from expspec.runtime.setup.target import Sharding
_configure = Sharding.configure
def _edited(self, build):
    _configure(self, build)
    config = json.loads(Path(build.arguments["deepspeed"]).read_text())
    {edit}
    build.arguments["deepspeed"] = config
Sharding.configure = _edited
"""


def differences(run):
    result = run.verify()
    assert (result.code, run.record.steps) == (1, []), run.log
    return {finding["field"]: finding.get("observed") for finding in result.findings("fail", "setting-took-effect")}


def test_fsdp2_that_falls_back_to_ddp(project):
    run = train(spec_under(project, "fsdp2", "grpo"), before=FALLS_BACK_TO_DDP)
    assert differences(run) == {"target.strategy": "ddp"}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (
            "config['zero_optimization']['stage'] = 1; del config['gradient_clipping']",
            {"target.strategy": "zero1", "train.max_grad_norm": 1.0},
        ),
        slow(
            "config['optimizer'] = {'type': 'Adam', 'params': {'lr': 'auto', 'torch_adam': True}}",
            {"train.optimizer": "DeepSpeed's Adam"},
        ),
    ],
    ids=["another stage and its default clip", "its own optimizer"],
)
def test_deepspeed_with_other_settings(project, edit, expected):
    run = train(spec_under(project, "zero2", "sft", {"train.max_grad_norm": 0.5}), before=EDITED.format(edit=edit))
    assert differences(run).items() >= expected.items()


def test_qlora_on_a_base_that_was_not_quantized(project):
    run = train(spec_under(project, "ddp", "sft", QLORA, ranks=1), before=NOT_QUANTIZED)
    assert differences(run).keys() == {"lora.quantize", "lora.double_quantize"}
