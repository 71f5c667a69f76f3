"""Evaluation inside real training jobs."""

import json
import shutil

import pytest

from expspec.features.evaluation.summaries import held_out
from support.cli import expspec
from support.fields import assert_every_field_is_noticed
from support.heldout import ANSWERED, SCORERS, held_out_rows
from support.runs import at_step, killed_at, same_weights, train

COMMON = {"train.steps": 6, "train.save_every": 2, "lora": {"dropout": 0.1}, "train.activation_checkpointing": True}
COMMON |= {"train.learning_rate": 0.05}
SAMPLED = {"every": 2, "category": "kind", "id": "name", "group": "video", "temperature": 1, "batch_size": 4}
SAMPLED |= {"scorer": {"function": "scorers.py:noisy", "args": {"skip": "q3"}}, "max_completion_tokens": 5}
SAMPLED |= {"judge": "rubric 2", "hardware": "a laptop"}
HELD_OUT = {"data.eval": {"path": "held.jsonl"}}


@pytest.fixture(scope="module")
def project(shared_project):
    shared_project.rows("held.jsonl", held_out_rows(11))
    shared_project.write("scorers.py", SCORERS)
    for name in ("prompts.jsonl", "pairs.jsonl"):
        rows = map(json.loads, (shared_project / name).read_text().splitlines())
        shared_project.rows(name, [row | {"video": "trained"} for row in rows])
    return shared_project


@pytest.fixture(scope="module")
def plain(project):
    return {method: train(project.spec(method, COMMON, name=f"plain-{method}.yaml")) for method in ("sft", "grpo")}


@pytest.fixture(scope="module")
def sampled(project):
    changes = COMMON | HELD_OUT | {"eval": SAMPLED}
    return {method: train(project.spec(method, changes, name=f"sampled-{method}.yaml")) for method in ("sft", "grpo")}


@pytest.fixture(scope="module")
def by_loss(project):
    return train(project.spec("sft", COMMON | HELD_OUT, name="loss.yaml"))


def scores(run):
    return [[item.score for item in summary.items] for summary in held_out(run.folder)[0]]


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_sampled_answers_and_a_scorer_that_draws_random_numbers_change_no_bit_of_the_export(plain, sampled, method):
    sampled[method].verified()
    assert same_weights(sampled[method].folder / "model", plain[method].folder / "model")
    tokenizers = [(run[method].folder / "model" / "tokenizer.json").read_bytes() for run in (plain, sampled)]
    assert tokenizers[0] == tokenizers[1]
    assert sampled[method].record.steps == plain[method].record.steps


def test_every_field_of_the_section_is_noticed(sampled):
    assert {"eval.judge", "eval.scorer", "eval.group"} <= assert_every_field_is_noticed(sampled["sft"])


def test_results_are_per_item_per_category_and_pooled_from_step_0(sampled):
    result = sampled["grpo"].verified()
    evaluations = result.json["evaluations"]
    assert [evaluation["step"] for evaluation in evaluations] == [0, 2, 4, 6]
    last, items = evaluations[-1], held_out(sampled["grpo"].folder)[0][-1].items
    assert [item.id for item in items] == [f"q{index}" for index in range(11)]
    assert all(0 < len(item.completion.split()) <= 5 for item in items if item.completion)
    judged = [item.score for item in items if item.id != "q3"]
    assert last["pooled"]["mean"] == pytest.approx(sum(judged) / 10)
    assert last["pooled"]["low"] < last["pooled"]["mean"] < last["pooled"]["high"]
    assert (last["pooled"]["items"], last["pooled"]["left_out"]) == (10, 1)
    assert {name: part["items"] for name, part in last["categories"].items()} == {"even": 6, "odd": 4}
    assert last["gain"]["mean"] == pytest.approx(last["pooled"]["mean"] - evaluations[0]["pooled"]["mean"])
    assert (last["setup"]["eval.judge"], last["devices"], list(last["extra"])) == ("rubric 2", ["cpu"], ["length"])
    assert result.rules("warn") == {"items-judged"}


def test_held_out_data_alone_gets_each_rows_loss_as_torch_computes_it(project, plain, by_loss):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(project / "base")
    model = AutoModelForCausalLM.from_pretrained(project / "base", dtype=torch.float32)
    expected = []
    for row in held_out_rows(11):
        asked = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]])
        expected.append(model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < len(asked), -100)).loss.item())
    assert scores(by_loss)[0] == pytest.approx(expected, rel=1e-5)
    first, last = by_loss.verified().json["evaluations"]
    assert (first["step"], last["step"], last["lower_is_better"]) == (0, 6, True)
    assert last["gain"]["mean"] == pytest.approx(first["pooled"]["mean"] - last["pooled"]["mean"])
    assert same_weights(by_loss.folder / "model", plain["sft"].folder / "model")


@pytest.mark.parametrize(
    ("demand", "code"),
    [
        ({"max_score": 10, "min_score": 1, "min_gain": -1}, 0),
        ({"max_score": 1}, 1),
        ({"min_score": 10}, 1),
        ({"min_gain": 1}, 1),
    ],
)
def test_expect_can_demand_a_score_or_a_gain(project, by_loss, demand, code):
    result = by_loss.verify(project.spec("sft", COMMON | HELD_OUT | {"expect": demand}, name="demand.yaml"))
    assert result.code == code
    assert [f["field"] for f in result.findings("fail")] == [f"expect.{name}" for name in demand if code]


def test_a_model_that_learns_the_answer_shows_a_resolved_gain_in_exact_match(project):
    project.rows("same.jsonl", [row | {"completion": ANSWERED} for row in held_out_rows(56)[24:]])
    project.rows("same-held.jsonl", [{"messages": row["prompt"] + ANSWERED} for row in held_out_rows(24)])
    changes = {"data": {"train": {"path": "same.jsonl"}, "eval": {"path": "same-held.jsonl"}}, "train.steps": 25}
    changes |= {"eval": {"scorer": {"builtin": "exact_match"}, "max_completion_tokens": 4}}
    changes |= {"train.learning_rate": 1e-2, "expect": {"min_score": 0.9, "gain_resolved": True}}
    first, last = train(project.spec("sft", changes, name="learns.yaml")).verified().json["evaluations"]
    assert (first["pooled"]["mean"], last["pooled"]["mean"] > 0.9, last["improved"]) == (0, True, True)


def test_a_score_that_never_moves_warns_and_resolves_no_gain(project):
    changes = HELD_OUT | {"eval": {"scorer": {"function": "rewards.py:constant"}, "every": 2}}
    result = train(project.spec("grpo", changes | {"expect.gain_resolved": True}, name="flat.yaml")).verify()
    assert "1 at all 3 evaluations" in result.findings("warn", "score-moves")[0]["message"]
    assert result.rules("fail") == {"score-as-expected"}


@pytest.mark.parametrize(
    "fault",
    [killed_at(5), at_step(4, "os.kill(os.getpid(), signal.SIGTERM)")],
    ids=["killed", "paused before an evaluation"],
)
def test_a_resumed_run_has_the_scores_and_weights_of_an_unbroken_one(sampled, tmp_path, fault):
    whole = sampled["grpo"]
    run = train(whole.spec, tmp_path / "run", before=fault)
    assert [summary.step for summary in held_out(run.folder)[0]] == ([0, 2, 4] if run.codes == [-9] else [0, 2])
    run = train(whole.spec, tmp_path / "run", resume=True)
    assert run.verified().json["evaluations"] == whole.verified().json["evaluations"]
    assert same_weights(run.folder / "model", whole.folder / "model")


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_two_ranks_score_each_row_once_as_one_rank_does(project, method):
    changes = HELD_OUT | {"train.steps": 2, "eval": {} if method == "sft" else {"batch_size": 5}}
    one = train(project.spec(method, changes, name=f"one-{method}.yaml"))
    two = train(project.spec(method, changes | {"target.devices_per_node": 2}, name=f"two-{method}.yaml"))
    two.verified()
    assert None not in scores(two)[-1]
    assert scores(two)[0] == pytest.approx(scores(one)[0], rel=1e-5)


@pytest.mark.parametrize("step", [0, 4])
def test_a_scorer_that_raises_stops_the_job_only_before_it_has_trained(project, step):
    scorer = {"function": "scorers.py:failing", "args": {"step": step}}
    run = train(
        project.spec("sft", HELD_OUT | {"eval": {"scorer": scorer, "max_completion_tokens": 2}}, name=f"f{step}.yaml")
    )
    result = run.verify()
    assert (result.code, run.record.finished, len(run.record.steps)) == ((3, True, 4) if step else (1, False, 0))
    assert any("the judge is away" in finding["message"] for finding in result.findings(rule="evaluations-on-interval"))


@pytest.mark.parametrize("content", [None, "{", "edited"])
def test_scores_that_are_lost_or_edited_do_not_count(sampled, tmp_path, content):
    folder = shutil.copytree(sampled["sft"].folder, tmp_path / "run")
    file = folder / "evaluations" / "step-6.json"
    edited = file.read_text().replace('"score":null', '"score":1')
    file.unlink()
    if content:
        file.write_text(edited if content == "edited" else content)
    result = expspec("verify", sampled["sft"].spec, folder, "--json")
    assert (result.code, result.rules("unverified")) == (3, {"evaluations-on-interval"})
    assert "scores-match-weights" in result.rules("warn")
    assert [evaluation["step"] for evaluation in result.json["evaluations"]] == [0, 2, 4]


def test_rows_that_the_default_scorer_cannot_read_leave_the_run_valid(project):
    project.rows("bare.jsonl", [{"question": "w55 w55"}])
    run = train(project.spec("sft", {"data.eval": {"path": "bare.jsonl"}}, name="bare.yaml"))
    result = run.verified()
    assert "evaluations" not in result.json
    assert "held-out-scorable" in result.rules("warn")
