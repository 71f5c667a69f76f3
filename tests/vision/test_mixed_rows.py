"""Images in only some rows, on two ranks that shard the model or its gradients."""

import pytest

from support.engines import assert_same_training, slow, spec_under
from support.models import QWEN3_8B, QWEN3_VL_8B, planned
from support.project import Project, pairs, prompts
from support.runs import train
from support.vision import TEXT_MODEL, image_rows

# In this order, the ranks' micro-batches have an image on the first, the second, neither and both.
HAS_IMAGE = [1, 0, 0, 1, 0, 0, 1, 1]
SFT = {"train.steps": 2, "train.batch_size": 4, "target.micro_batch_size": 1, "vision.max_pixels": 1024}
SFT |= {"trl.train_sampling_strategy": "sequential", "train.optimizer": "sgd", "train.learning_rate": 0.1}
SFT |= {"train.activation_checkpointing": True}


AVERAGED = {"target.average_head_gradient": True}


def mixed(project, strategy, changes=None):
    rows = zip(HAS_IMAGE, pairs(8), image_rows(8, 1), strict=True)
    project.rows("pairs.jsonl", [choices[has_image] for has_image, *choices in rows])
    return train(spec_under(project, strategy, "sft", SFT | (changes or {})))


@pytest.fixture(scope="module")
def reference(shared_project):
    return mixed(shared_project, "ddp")


@pytest.mark.parametrize(
    ("strategy", "changes"),
    [("fsdp2", AVERAGED), slow("fsdp2", {"target.cpu_offload": "all"}), slow("zero2", {}), slow("zero3", {})],
    ids=str,
)
def test_the_updates_are_those_of_ddp(project, reference, strategy, changes):
    run = mixed(project, strategy, changes)
    assert {"settings-agree", "engine-keeps-contract"} & run.verified().rules("warn") == set()
    assert_same_training(run, reference, weights=1e-6)


HEAD = {"lora": {"train_fully": ["lm_head"]}}


@pytest.mark.parametrize(
    ("config", "changes", "warns"),
    [
        (QWEN3_VL_8B, {}, True),
        (QWEN3_8B, HEAD, True),
        (QWEN3_VL_8B, AVERAGED, False),
        (QWEN3_VL_8B, {"lora": {}}, False),
        (QWEN3_VL_8B, {"target.strategy": "zero3"}, False),
        (QWEN3_8B, {}, False),
    ],
)
def test_validate_says_where_the_heads_gradient_would_not_be_averaged(project, config, changes, warns):
    result = planned(project, config, {"target.strategy": "fsdp2", "target.devices_per_node": 8} | changes)
    assert bool(result.findings("warn", "engine-keeps-contract")) == warns


@pytest.mark.slow
@pytest.mark.parametrize("is_averaged", [False, True])
def test_a_text_models_head_that_is_trained_beside_an_adapter(tmp_path, is_averaged):
    project = Project.create(tmp_path / "text", TEXT_MODEL)
    changes = HEAD | {"train.optimizer": "sgd", "train.steps": 1}
    expected = train(spec_under(project, "ddp", "sft", changes)).record.steps[0]
    run = train(spec_under(project, "fsdp2", "sft", changes | (AVERAGED if is_averaged else {})))
    assert (run.record.steps[0].grad_norm == pytest.approx(expected.grad_norm, rel=1e-4)) == is_averaged
    assert ("engine-keeps-contract" in run.verified().rules("warn")) != is_averaged


def test_by_default_fsdp2_warns_that_the_heads_gradient_is_not_averaged(project, reference):
    run = mixed(project, "fsdp2")
    assert "output head" in run.verified().findings("warn", "engine-keeps-contract")[0]["message"]
    first, expected = run.record.steps[0], reference.record.steps[0]
    assert first.loss == pytest.approx(expected.loss) and first.grad_norm > 1.01 * expected.grad_norm


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_with_an_adapter_and_a_frozen_tower(project, strategy):
    run = mixed(project, strategy, {"lora": {}, "vision.tower": "frozen", "train.precision": "bf16-mixed"})
    assert run.verified().json["updates"]["effective"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "zero3"])
def test_grpo_samples_and_scores_with_a_reference_model(project, strategy):
    pictured = [{"images": row["images"], "prompt": row["prompt"]} for row in image_rows(2, 1)]
    project.rows("prompts.jsonl", [pictured[0], *prompts(2), pictured[1]])
    changes = {"train.steps": 2, "trl.shuffle_dataset": False, "grpo.kl_beta": 0.04, "grpo.max_completion_tokens": 3}
    changes |= {"vision.max_pixels": 1024, "trl.generation_kwargs": {"suppress_tokens": list(range(2, 16))}}
    assert train(spec_under(project, strategy, "grpo", changes)).verified().json["updates"]["effective"] == 2
