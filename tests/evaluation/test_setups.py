"""Evaluation with images, in an environment, and under the sharded engines."""

import pytest

from expspec.features.evaluation.summaries import held_out
from support.agents import agent_spec, tasks
from support.cli import expspec
from support.engines import slow, spec_under
from support.heldout import SCORERS, held_out_rows
from support.runs import same_weights, train
from support.vision import image_rows, vision_project


def results(run, index=0):
    return [(item.completion, item.score) for item in held_out(run.folder)[0][index].items]


@pytest.mark.parametrize("scorer", ["loss", slow("contains")])
def test_rows_with_and_without_images_are_scored_and_the_images_count(tmp_path, warm, scorer):
    project = vision_project(tmp_path / "project")
    rows = [row | {"completion": [{"role": "assistant", "content": "red"}]} for row in image_rows(3, images=1)]
    project.rows("held.jsonl", [*rows, {name: rows[0][name] for name in ("prompt", "completion")}])
    common = {"train.steps": 2, "train.batch_size": 2}
    settings = {"scorer": {"builtin": scorer}, "every": 1} | ({} if scorer == "loss" else {"max_completion_tokens": 4})
    run = train(project.spec("sft", common | {"data.eval": {"path": "held.jsonl"}, "eval": settings}))
    run.verified()
    scores = [score for _, score in results(run, -1)]
    assert None not in scores and (scorer != "loss" or len(set(scores)) == 4)
    assert same_weights(run.folder / "model", train(project.spec("sft", common, name="plain.yaml")).folder / "model")
    later = expspec("eval", run.folder, "--json").json["evaluations"][0]
    assert later["repeats"] == pytest.approx([sum(scores) / 4] * 2, rel=1e-5)


def test_a_finished_agent_plays_the_held_out_tasks_again(project, warm):
    project.rows("held.jsonl", tasks(10)[6:])
    run = train(agent_spec(project, {"data.eval": {"path": "held.jsonl"}, "eval.category": "kind"}))
    in_job = results(run, -1)
    later = expspec("eval", run.folder, "--json").json["evaluations"][0]
    assert (later["scorer"], len(later["repeats"]), list(later["categories"])) == ("success", 2, ["a", "b"])
    assert [item["score"] for item in later["items"]] == [score for _, score in in_job]


@pytest.mark.parametrize(
    ("strategy", "scorer", "lora"),
    [
        ("fsdp2", "noisy", True),
        slow("fsdp2", "noisy", False),
        slow("fsdp2", "loss", False),
        slow("zero2", "noisy", False),
        slow("zero3", "noisy", True),
        slow("zero3", "loss", False),
    ],
)
def test_sharded_ranks_score_as_one_rank_does_and_train_as_without_scoring(project, strategy, scorer, lora):
    project.rows("held.jsonl", held_out_rows(5))
    project.write("scorers.py", SCORERS)
    common = {"train.steps": 3, "train.learning_rate": 0.03} | ({"lora": {}} if lora else {})
    answers = {"scorer": {"function": "scorers.py:noisy"}, "max_completion_tokens": 6, "batch_size": 2}
    changes = common | {
        "data.eval": {"path": "held.jsonl"},
        "eval": {"every": 1} | (answers if scorer != "loss" else {}),
    }
    run = train(spec_under(project, strategy, "sft", changes))
    run.verified()
    alone = train(project.spec("sft", changes, name="alone.yaml"))
    assert [score for _, score in results(run)] == pytest.approx([score for _, score in results(alone)], rel=1e-5)
    plain = train(spec_under(project, strategy, "sft", common, name="plain"))
    assert same_weights(run.folder / "model", plain.folder / "model")
