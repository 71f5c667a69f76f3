"""Real runs of a Qwen3.5 with a vision tower, on text, split over two CPU ranks and unsplit."""

import json

import pytest

from expspec.plan import requirements
from support.engines import QLORA, assert_same_training, observed, slow, spec_under, tensors
from support.project import Project
from support.runs import killed_at, same_weights, train
from support.split_rows import save_tiny

# With SGD and no clipping, a tensor's update is its gradient. Each update has two passes of two rows.
SFT = {"train.steps": 2, "train.batch_size": 4, "target.micro_batch_size": 2, "train.activation_checkpointing": True}
SFT |= {"train.optimizer": "sgd", "train.learning_rate": 0.1, "train.max_grad_norm": 1e3, "train.save_every": 1}
SFT |= {"vision.tower": "frozen"}
CASES = {"full": SFT, "lora": SFT | {"lora": {}}, "qlora": SFT | QLORA}
SPLIT = {"target.sequence_parallel": 2}


def rows(count):
    """Of 9 to about 150 tokens. The long prompts leave the first rank no supervised token."""
    return [
        {
            "prompt": [{"role": "user", "content": f"{index} " + "abc" * (index * 11 % 37)}],
            "completion": [{"role": "assistant", "content": "xyz"[index % 3] + "de" * (index * 5 % 17)}],
        }
        for index in range(count)
    ]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_tiny("qwen3_5", folder / "model")
    project = Project.create(folder / "project", folder / "model")
    project.rows("pairs.jsonl", rows(8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(requirements, "needs_torchvision", lambda config: False)  # only Qwen's own processor does
        yield project


@pytest.fixture(scope="module")
def run_of(hybrid):
    runs = {}

    def run(strategy, case, *, split):
        name, changes = f"{strategy}-{case}-{split}", CASES[case] | (SPLIT if split else {})
        ranks = 1 if strategy == "ddp" else 2
        if name not in runs:
            runs[name] = train(spec_under(hybrid, strategy, "sft", changes, ranks=ranks, name=name))
            runs[name].verified()
        return runs[name]

    return run


def second_update(run):
    """By then both matrices of an adapter have a gradient."""
    [first] = run.folder.glob("**/checkpoint-1")
    before = tensors(first)
    return {name: tensor - before[name] for name, tensor in tensors(run.folder / "model").items()}


@pytest.mark.parametrize(
    ("strategy", "case"),
    [("zero2", "qlora"), slow("zero3", "qlora"), slow("zero3", "lora"), slow("zero2", "full"), slow("zero3", "full")],
)
def test_a_hybrid_model_has_the_loss_and_gradients_of_an_unsplit_run(run_of, strategy, case):
    # ZeRO-3 draws random numbers as it builds an unquantized model, so an adapter starts elsewhere than under DDP.
    reference = "zero3" if (strategy, case) == ("zero3", "lora") else "ddp"
    run, unsplit = run_of(strategy, case, split=True), run_of(reference, case, split=False)
    assert observed(run)["target.sequence_parallel"] == 2
    assert_same_training(run, unsplit, rel=1e-5, weights=1e-6)
    found, expected = second_update(run), second_update(unsplit)
    in_linear_attention = [name for name in expected if "linear_attn" in name]
    assert in_linear_attention and all(expected[name].any() for name in in_linear_attention)
    for name, update in expected.items():
        assert (found[name] - update).norm() <= 1e-3 * update.norm() + 1e-6, name


@pytest.mark.slow
def test_it_resumes_in_bf16_to_the_weights_of_an_unbroken_run(hybrid, tmp_path):
    changes = CASES["qlora"] | SPLIT | {"train.precision": "bf16-mixed", "train.optimizer": "adamw_torch_fused"}
    spec = spec_under(hybrid, "zero2", "sft", changes | {"train.learning_rate": 1e-3}, name="resumed")
    whole = train(spec)
    assert train(spec, tmp_path / "run", before=killed_at(2)).codes == [-9, -9]
    run = train(spec, tmp_path / "run", resume=True)
    assert [segment["resumed_from"] for segment in run.verified().json["segments"]] == [0, 1]
    assert same_weights(run.folder / "model", whole.folder / "model")


@pytest.mark.slow
def test_the_trainer_evaluates_on_whole_rows(hybrid):
    hybrid.rows("held-out.jsonl", rows(12)[8:])
    changes = CASES["lora"] | {"data.eval": {"path": "held-out.jsonl"}}
    changes |= {"trl": {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 1}}
    changes |= {"target.micro_batch_size": 1}
    split = train(spec_under(hybrid, "zero2", "sft", changes | SPLIT, name="evaluating"))
    unsplit = train(spec_under(hybrid, "ddp", "sft", changes, ranks=1, name="evaluating-unsplit"))
    split.verified()
    assert_same_training(split, unsplit)
    assert eval_losses(split) == pytest.approx(eval_losses(unsplit), rel=1e-4) and len(eval_losses(split)) == 2


def eval_losses(run):

    [state] = run.folder.glob("**/checkpoint-2/trainer_state.json")
    return [line["eval_loss"] for line in json.loads(state.read_text())["log_history"] if "eval_loss" in line]


@pytest.mark.slow
def test_the_job_stops_if_a_layer_does_not_take_part_in_the_exchange(hybrid):
    replaced = """
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen
plain = qwen.causal_conv1d_fn
qwen.causal_conv1d_forward = lambda conv, x, *_, activation, **__: plain(x, conv.weight[:, 0], None, activation)
"""
    run = train(spec_under(hybrid, "zero2", "sft", CASES["lora"] | SPLIT, name="replaced"), before=replaced)
    [finding] = run.verify().findings("fail")
    assert (finding["rule"], run.record.steps) == ("sequence-parallel-supported", [])
    assert "did not call transformers' `causal_conv1d_fn`" in finding["message"]
