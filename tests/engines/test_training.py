"""Real training on two CPU ranks under every engine."""

import json
import math
import shutil

import pytest
import torch

from support.engines import DEAD, QLORA, SHARDED, STRATEGIES, assert_same_training, observed, slow, spec_under, tensors
from support.project import pairs
from support.runs import killed_at, same_weights, train
from support.vision import vision_project

# Two passes an update, a clip that bites, and a checkpoint in the second epoch, which begins after step 4.
SFT = {
    "train.steps": 6,
    "train.save_every": 5,
    "train.warmup_steps": 2,
    "train.schedule": "cosine",
    "train.weight_decay": 0.1,
    "train.max_grad_norm": 0.5,
    "target.micro_batch_size": 2,
}
GRPO = {
    "train.steps": 3,
    "train.save_every": 2,
    "train.precision": "bf16-mixed",
    "train.activation_checkpointing": True,
    "grpo.max_completion_tokens": 3,
    "grpo.kl_beta": 0.04,
    "target.micro_batch_size": 4,
}
CASES = {
    "sft": ("sft", SFT),
    "sft-lora": ("sft", SFT | {"lora": {"dropout": 0.1, "train_fully": ["norm"]}, "train.precision": "bf16-mixed"}),
    "sft-qlora": ("sft", SFT | QLORA | {"train.precision": "bf16-mixed"}),
    "grpo": ("grpo", GRPO),
    "grpo-lora": ("grpo", GRPO | {"lora": {}}),
    "grpo-qlora": ("grpo", GRPO | QLORA),
    "ulysses": ("sft", SFT | {"target.sequence_parallel": 2}),
}


def evaluating(project):
    project.rows("held-out.jsonl", pairs(48)[40:])
    return {"data.eval": {"path": "held-out.jsonl"}, "trl": {"eval_strategy": "steps", "eval_steps": 2}}


@pytest.fixture(scope="module")
def run_of(shared_project):
    runs = {}

    def run(strategy, case):
        name = f"{strategy}-{case}"
        if name not in runs:
            runs[name] = train(spec_under(shared_project, strategy, *CASES[case], name=name))
        return runs[name]

    return run


@pytest.mark.parametrize("case", ["sft", "grpo-lora", *map(slow, ["sft-lora", "sft-qlora", "grpo", "grpo-qlora"])])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_verifies_under_the_engine_that_was_asked_for(run_of, strategy, case):
    run = run_of(strategy, case)
    result = run.verified()
    steps = CASES[case][1]["train.steps"]
    at_rate_zero = case.startswith("sft")
    assert result.json["updates"] == {"steps": steps, "applied": steps, "effective": steps - at_rate_zero}
    assert (observed(run)["target.strategy"], observed(run)["target.devices_per_node"]) == (strategy, 2)
    assert {tensor.dtype for tensor in tensors(run.folder / "model").values()} == {torch.float32}
    assert "FutureWarning" not in run.log


@pytest.mark.parametrize("strategy", SHARDED)
def test_a_sharded_engine_makes_the_updates_that_ddp_makes(run_of, strategy):
    run, reference = run_of(strategy, "sft"), run_of("ddp", "sft")
    assert all(step.grad_norm > 0.5 for step in reference.record.steps)
    assert_same_training(run, reference)
    configs = [json.loads((each.folder / "model/config.json").read_text()) for each in (run, reference)]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("strategy", SHARDED)
def test_a_sharded_engine_samples_and_learns_as_ddp_does(run_of, strategy):
    first, expected = (run_of(each, "grpo-lora").record.steps[0] for each in (strategy, "ddp"))
    assert (first.signal, first.metrics["reward"]) == (expected.signal, expected.metrics["reward"])
    assert first.grad_norm == pytest.approx(expected.grad_norm, rel=0.02)


@pytest.mark.parametrize("strategy", ["zero2", slow("zero3")])
def test_ulysses_makes_the_updates_that_ddp_makes(run_of, strategy):
    run = run_of(strategy, "ulysses")
    run.verified()
    assert observed(run)["target.sequence_parallel"] == 2
    assert run.record.last("begin")["steps_per_epoch"] == 4
    assert_same_training(run, run_of("ddp", "sft"))


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "rows"), [(2, 13), (4, 20)], ids=["a short last batch", "two replicas"])
def test_ulysses_takes_an_epoch_that_does_not_divide(project, ranks, rows):
    project.rows("pairs.jsonl", pairs(rows))
    changes = {"train.steps": ..., "train.epochs": 2, "target.micro_batch_size": 2, "lora": {}}
    changes |= evaluating(project)
    run = train(spec_under(project, "zero3", "sft", changes | {"target.sequence_parallel": 2}, ranks=ranks))
    assert run.verified().json["updates"]["effective"] == 2 * math.ceil(rows / 8)
    reference = train(spec_under(project, "ddp", "sft", changes, ranks=ranks // 2))
    assert [step.tokens for step in run.record.steps] == [step.tokens for step in reference.record.steps]
    assert run.record.steps[0].loss == pytest.approx(reference.record.steps[0].loss, rel=1e-5)


@pytest.mark.parametrize(
    ("strategy", "case"),
    [
        *((strategy, "sft") for strategy in SHARDED),
        slow("ddp", "sft"),
        slow("zero2", "ulysses"),
        *(slow(strategy, case) for strategy in SHARDED for case in ("sft-lora", "sft-qlora", "grpo")),
    ],
)
def test_a_resume_ends_at_the_weights_of_an_unbroken_run(run_of, tmp_path, strategy, case):
    """The copy is cut back to its first checkpoint, as a kill in the next step would have left it."""
    whole, saved = run_of(strategy, case), CASES[case][1]["train.save_every"]
    folder = shutil.copytree(whole.folder, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    lines = (folder / "record.jsonl").read_text().splitlines(keepends=True)
    last = next(index for index, line in enumerate(lines) if json.loads(line)["event"] == "checkpoint")
    (folder / "record.jsonl").write_text("".join(lines[: last + 1]))

    run = train(whole.spec, folder, resume=True)
    assert [segment["resumed_from"] for segment in run.verified().json["segments"]] == [0, saved]
    assert same_weights(run.folder / "model", whole.folder / "model")


@pytest.mark.slow
def test_a_run_that_was_really_killed_resumes(run_of, tmp_path):
    whole = run_of("zero3", "sft")
    assert train(whole.spec, tmp_path / "run", before=killed_at(6)).codes == [-9, -9]
    run = train(whole.spec, tmp_path / "run", resume=True)
    run.verified()
    assert same_weights(run.folder / "model", whole.folder / "model")


@pytest.mark.parametrize(("strategy", "ranks", "more"), [*((s, 2, {}) for s in STRATEGIES), ("ddp", 1, QLORA)])
def test_a_dead_run_is_stopped_though_its_weights_move(project, strategy, ranks, more):
    changes = DEAD | more | {"train.steps": 20, "train.weight_decay": 0.1, "grpo.max_completion_tokens": 2}
    run = train(spec_under(project, strategy, "grpo", changes, ranks=ranks))
    result = run.verify()
    assert (result.code, result.json["updates"]) == (1, {"steps": 2, "applied": 2, "effective": 0})
    assert "the same reward, 0.35" in result.findings("fail", "updates-effective")[0]["message"]
    assert all(step.moved for step in run.record.steps)
    assert not (run.folder / "model").exists()


@pytest.mark.parametrize("method", ["sft", slow("grpo")])
def test_qlora_trains_on_one_rank(project, method):
    changes = {"lora": QLORA["lora"] | {"train_fully": ["down_proj"], "targets": ["q_proj"]}}
    run = train(spec_under(project, "ddp", method, changes | {"train.precision": "bf16-mixed"}, ranks=1))
    assert run.verified().json["updates"] == {"steps": 4, "applied": 4, "effective": 4}
    assert (observed(run)["lora.quantize"], observed(run)["lora.double_quantize"]) == ("nf4", True)
    saved = tensors(run.folder / "model")
    assert {tensor.dtype for tensor in saved.values()} == {torch.float32}
    assert saved["base_model.model.model.layers.0.mlp.down_proj.weight"].shape == (32, 64)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", SHARDED)
def test_a_sharded_engine_runs_on_one_device_and_evaluates(project, strategy):
    changes = evaluating(project)
    run = train(spec_under(project, strategy, "sft", changes | {"train.precision": "bf16-mixed"}, ranks=1))
    run.verified()
    assert observed(run)["target.strategy"] == strategy
    assert {tensor.dtype for tensor in tensors(run.folder / "model").values()} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adamw_8bit"])
def test_deepspeed_steps_with_the_contracts_optimizer(project, optimizer):
    changes = {"train.optimizer": optimizer, "train.steps": 2}
    runs = [train(spec_under(project, strategy, "sft", changes)) for strategy in ("zero3", "ddp")]
    runs[0].verified()
    assert_same_training(*runs, weights=1e-6 if optimizer == "sgd" else 3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["images", "text"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_vision_language_model_trains_whole(tmp_path, strategy, rows):
    """With rows of text its vision tower gets no gradient."""
    project = vision_project(tmp_path / "project")
    if rows == "text":
        project.rows("pairs.jsonl", pairs(16))
    changes = {"train.steps": 2, "train.precision": "bf16-mixed", "train.activation_checkpointing": True}
    run = train(spec_under(project, strategy, "sft", changes))
    assert run.verified().json["updates"]["effective"] == 2
    config = json.loads((run.folder / "model/config.json").read_text())
    assert {config["dtype"], config["text_config"].get("dtype", "float32")} == {"float32"}
