"""Real runs of the tiny vision-language model."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from expspec.weights import read_headers
from support.fields import assert_every_field_is_noticed
from support.project import pairs
from support.runs import same_weights, train
from support.vision import image_rows, png

# At one tile an image is 7 tokens, and a prompt 25: the two turns' 3 marks, 2 images and "Colours?".
SMALL = {"vision.max_pixels": 1024, "train.steps": 2}


def messages_of(run, rule):
    return [finding["message"] for finding in run.verified().findings(rule=rule)]


def failure(run):
    (finding,) = [event["finding"] for event in run.record.events("stop")]
    assert run.record.steps == []
    return finding


@pytest.fixture(scope="module")
def frozen(shared_project):
    changes = SMALL | {"vision.tower": "frozen", "vision.projector": "trained"}
    return train(shared_project.spec("sft", changes, name="frozen.yaml"))


def test_a_frozen_tower_keeps_its_weights_while_the_projector_learns(frozen):
    expected = ["The tower kept its weights.", "1 tensor of the projector changed."]
    assert messages_of(frozen, "vision-parts-as-asked") == expected


def test_the_limit_shrinks_the_images_and_is_saved_with_the_model(frozen):
    assert frozen.record.last("tokens")["longest"] == 25 + len("white green") + 1
    saved = json.loads((frozen.folder / "model" / "processor_config.json").read_text())
    assert saved["image_processor"]["size"] == {"longest_edge": 32}


def test_every_field_is_noticed(frozen):
    assert_every_field_is_noticed(frozen)


def test_images_in_parquet_train_to_the_same_weights_as_files(shared_project, frozen):
    def embedded(name):
        return {"bytes": (shared_project / name).read_bytes(), "path": None}

    rows = [row | {"images": [embedded(name) for name in row["images"]]} for row in image_rows(16)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), shared_project / "pairs.parquet")
    changes = SMALL | {"vision.tower": "frozen", "vision.projector": "trained", "data.train.path": "pairs.parquet"}
    run = train(shared_project.spec("sft", changes, name="parquet.yaml"))
    assert same_weights(run.folder / "model", frozen.folder / "model")


@pytest.mark.parametrize(("tower", "adapted"), [("frozen", 0), ("trained", 7)])
def test_lora_adapts_the_tower_only_where_it_is_trained(project, tower, adapted):
    run = train(project.spec("sft", SMALL | {"vision.tower": tower, "lora": {}, "sft.loss_on": "assistant"}))
    assert len(messages_of(run, "vision-parts-as-asked")) == 2
    names = [name for name in read_headers(run.folder / "model") if "lora_B" in name]
    assert (sum("text_model" in name for name in names), len(names)) == (14, 14 + adapted)


def test_verify_notices_a_tower_that_thawed_after_the_start(project):
    thaw = """
import expspec.runtime.training as training
_export = training._export
def export(job, trainer):
    trainer.model.model.vision_model.post_layernorm.bias.data.add_(1)
    _export(job, trainer)
training._export = export
"""
    run = train(project.spec("sft", SMALL | {"vision.tower": "frozen"}), before=thaw)
    assert run.verify().rules("fail") == {"vision-parts-as-asked"}


def test_a_limit_that_the_processor_ignores_stops_the_job(project):
    ignoring = "import expspec.features.vision.runtime.feature as vision; vision.set_limits = lambda *_: None"
    finding = failure(train(project.spec("sft", SMALL), before=ignoring))
    assert (finding["field"], finding["observed"]) == ("vision.max_pixels", 64 * 64)


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_rows_may_have_any_number_of_images_and_a_system_prompt(project, method):
    project.write("images/wide.png", png("blue", (200, 40)))
    rows = [*image_rows(1, 3), *pairs(1), *image_rows(1, 1), image_rows(1)[0] | {"images": ["images/wide.png"]}]
    project.rows("mixed.jsonl", [{k: v for k, v in r.items() if method == "sft" or k != "completion"} for r in rows])
    project.write("system.txt", "Look.")
    changes = {"data.train.path": "mixed.jsonl", "prompt.path": "system.txt", "vision.tower": "trained"}
    changes |= {"train.steps": 2} | ({"grpo.group_size": 4, "grpo.prompts_per_rollout": 4} if method == "grpo" else {})
    run = train(project.spec(method, changes))
    assert run.verified().json["updates"]["effective"] == 2
    prompt = len("Look.") + 2 + 3 + len("Colours?") + 3 * 34
    tokens = run.record.last("tokens")
    assert tokens.get("longest_prompt", tokens.get("longest")) == prompt + (len("red red red") + 1) * (method == "sft")


def test_grpo_keeps_each_rows_own_images_where_there_are_as_many_images_as_rows(project):
    checking = """
from transformers.models.idefics3.modeling_idefics3 import Idefics3Model
_forward = Idefics3Model.forward
def forward(self, *arguments, input_ids=None, pixel_values=None, **keywords):
    if pixel_values is not None:
        tiles = pixel_values.flatten(2).any(dim=2).sum(dim=1)
        assert (4 * tiles).tolist() == (input_ids == self.image_token_id).sum(dim=1).tolist()
    return _forward(self, *arguments, input_ids=input_ids, pixel_values=pixel_values, **keywords)
Idefics3Model.forward = forward
"""
    project.rows("prompts.jsonl", [{k: row[k] for k in row if k != "completion"} for row in pairs(1) + image_rows(1)])
    changes = SMALL | {"grpo.group_size": 2, "grpo.kl_beta": 0.1, "target.micro_batch_size": 2}
    assert train(project.spec("grpo", changes), before=checking).verified().json["updates"]["effective"] == 2


@pytest.mark.parametrize(("limit", "loss"), [(12, "would cut an image"), (25, "would leave nothing of the answer")])
def test_truncation_that_ruins_a_row_is_caught_before_training(project, limit, loss):
    project.rows("pairs.jsonl", [*pairs(2), *image_rows(1)])
    finding = failure(train(project.spec("sft", SMALL | {"sft.max_tokens": limit})))
    assert (finding["rule"], finding["line"], finding["observed"]) == ("rows-fit", 3, 25 + len("red red") + 1)
    assert loss in finding["message"]


def test_an_answer_that_is_only_shortened_warns_as_does_a_loss_on_image_tokens(project):
    rows = [{"images": row["images"], "messages": row["prompt"] + row["completion"]} for row in image_rows(2)]
    project.rows("pairs.jsonl", rows)
    warnings = train(project.spec("sft", SMALL | {"sft.max_tokens": 33})).verified().findings("warn")
    assert [finding["message"] for finding in warnings] == [
        "1 of 2 rows were truncated to 33 tokens.",
        "25% of the tokens in the loss are image placeholders.",
    ]


def test_held_out_rows_with_images_are_answered_and_scored(project):
    project.rows("held.jsonl", image_rows(2, 1))
    scoring = {"scorer": {"builtin": "exact_match"}, "max_completion_tokens": 2}
    run = train(project.spec("sft", SMALL | {"data.eval.path": "held.jsonl", "eval": scoring}))
    assert run.verified().findings("warn", "held-out-disjoint") == []


def test_a_damaged_image_is_found_before_training(project):
    project.write("images/blue.png", png("blue")[:-30])
    finding = failure(train(project.spec("sft", SMALL)))
    assert (finding["rule"], finding["line"]) == ("images-usable", 3)
    assert "blue.png cannot be read" in finding["message"]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "strategy"), [("grpo", "ddp"), ("sft", "fsdp2"), ("sft", "zero3")])
def test_a_frozen_tower_on_two_ranks(project, method, strategy):
    if strategy == "zero3":
        pytest.importorskip("deepspeed")
    changes = SMALL | {"vision.tower": "frozen", "vision.projector": "trained"}
    run = train(project.spec(method, changes | {"target.devices_per_node": 2, "target.strategy": strategy}))
    assert len(messages_of(run, "vision-parts-as-asked")) == 2
