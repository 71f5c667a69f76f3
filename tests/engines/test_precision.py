"""What each engine keeps in fp32, and the steps that it skips."""

import json
import math

import pytest
import torch

from support.engines import SHARDED, STRATEGIES, observed, slow, spec_under, tensors
from support.runs import train

POISON = """
import trl
_original = trl.SFTTrainer.compute_loss
def _loss(self, *arguments, **keywords):
    loss = _original(self, *arguments, **keywords)
    return loss * float("nan") if self.state.global_step in {steps} and self.args.process_index == 1 else loss
trl.SFTTrainer.compute_loss = _loss
"""


@pytest.mark.parametrize("strategy", [slow("ddp"), *SHARDED])
def test_an_update_that_bf16_cannot_hold_is_counted_and_saved(project, strategy):
    changes = {"train.precision": "bf16-mixed", "train.learning_rate": 2e-7, "train.steps": 3, "train.save_every": 2}
    run = train(spec_under(project, strategy, "sft", changes))
    assert run.verified().json["updates"]["effective"] == 3
    base = tensors(project / "base")
    for folder in (run.folder / "model", run.folder / "checkpoint-2"):
        saved = tensors(folder)
        assert saved.keys() == base.keys()
        now, before = (torch.cat([each[name].flatten() for name in base]) for each in (saved, base))
        assert (now != before).float().mean() > 0.95
        assert (now.bfloat16() != before).float().mean() < 0.05
        assert (now - before).abs().max() < 1e-6
        assert json.loads((folder / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_pure_bf16_has_no_fp32_copy(project, strategy):
    run = train(spec_under(project, strategy, "sft", {"train.precision": "bf16", "train.steps": 2}))
    run.verified()
    assert observed(run)["train.precision"] == "bf16"
    assert {tensor.dtype for tensor in tensors(run.folder / "model").values()} == {torch.bfloat16}


@pytest.mark.parametrize("strategy", [slow("zero2"), "zero3"])
def test_a_step_that_deepspeed_skips_is_not_applied(project, strategy):
    spec = spec_under(project, strategy, "sft", {"train.precision": "bf16-mixed"})
    run = train(spec, before=POISON.format(steps={1}))
    assert run.verified().json["updates"] == {"steps": 4, "applied": 3, "effective": 3}
    skipped = run.record.steps[1]
    assert (skipped.moved, skipped.grad_norm, skipped.cause) == (False, math.inf, "the gradient was not finite")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", SHARDED)
def test_gradients_that_stay_nan_stop_the_run(project, strategy):
    spec = spec_under(project, strategy, "sft", {"train.steps": 20, "expect.patience": 2})
    run = train(spec, before=POISON.format(steps=set(range(1, 20))))
    assert "training-finite" in run.verify().rules("fail")
    assert len(run.record.steps) <= 3
