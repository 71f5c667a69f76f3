"""Several held-out sets, pass@k, a score for each reward, and what a gain in the training reward is called."""

import itertools
import json
import random
import shutil
from statistics import fmean

import pytest

from expspec import api
from expspec.features.evaluation.pass_at import pass_at, passing
from expspec.features.evaluation.scores import Item
from expspec.features.evaluation.settings import Scoring
from expspec.features.evaluation.summaries import estimate, held_out
from support.cli import expspec
from support.fields import assert_every_field_is_noticed
from support.heldout import SCORERS, held_out_rows
from support.project import pairs
from support.runs import killed_at, same_weights, train

MAIN = {"data.eval": {"path": "held.jsonl"}}
SETS = MAIN | {"data.extra_eval": {"other-topic": {"path": "other.jsonl"}}, "train.save_every": 2}
SETS |= {"eval": {"every": 2, "id": "name"}}
REWARDS = {"grpo.rewards": [{"function": "rewards.py:odd", "weight": 2}, {"function": "rewards.py:short"}]}
SAMPLED = {"scorer": {"function": "scorers.py:even_first"}, "temperature": 1, "samples": 6, "pass_at": [4, 1]}


@pytest.fixture(scope="module")
def project(shared_project):
    shared_project.rows("held.jsonl", held_out_rows(12))
    shared_project.rows(
        "other.jsonl", [{k: row[k] for k in ("prompt", "completion")} for row in held_out_rows(25)[20:]]
    )
    shared_project.write("scorers.py", SCORERS)
    return shared_project


@pytest.fixture(scope="module")
def sets(project):
    return train(project.spec("sft", SETS, name="sets.yaml"))


@pytest.fixture(scope="module")
def rewarded(project):
    changes = MAIN | REWARDS | {"train.steps": 10, "train.learning_rate": 0.02}
    return train(project.spec("grpo", changes | {"eval": {"temperature": 1, "samples": 4}}, name="rewarded.yaml"))


@pytest.fixture(scope="module")
def sampled(project):
    changes = MAIN | REWARDS | {"train.steps": 2, "eval": SAMPLED | {"rewards": True, "batch_size": 36}}
    return train(project.spec("grpo", changes, name="sampled.yaml"))


def test_each_set_gets_the_scores_that_it_would_get_alone(project, sets):
    alone = train(project.spec("sft", {"data.eval": {"path": "other.jsonl"}, "eval.every": 2}, name="alone.yaml"))
    main, other = held_out(sets.folder)
    assert [(series[0].dataset, len(series[0].items)) for series in (main, other)] == [(None, 12), ("other-topic", 5)]
    assert [summary.items for summary in other] == [summary.items for summary in held_out(alone.folder)[0]]
    assert same_weights(sets.folder / "model", alone.folder / "model")
    assert "Held-out loss on other-topic" in expspec("verify", sets.spec, sets.folder).text
    assert "data.extra_eval" in assert_every_field_is_noticed(sets)


def test_the_main_set_keeps_its_files_and_alone_meets_expect(project, sets):
    files = {path.relative_to(sets.folder / "evaluations").as_posix() for path in sets.folder.rglob("step-*.json")}
    assert files == {f"{folder}step-{step}.json" for folder in ("", "other-topic/") for step in (0, 2, 4)}
    result = sets.verify(project.spec("sft", SETS | {"expect.max_score": 10}, name="demand.yaml"))
    observed = [finding["observed"] for finding in result.findings(rule="score-as-expected")]
    assert observed == [held_out(sets.folder)[0][-1].pooled.mean]


def test_a_resume_completes_every_set(sets, tmp_path):
    train(sets.spec, tmp_path / "run", before=killed_at(3))
    run = train(sets.spec, tmp_path / "run", resume=True)
    assert run.verified().json["evaluations"] == sets.verified().json["evaluations"]


def test_lost_scores_of_a_further_set_are_missed_and_can_be_made_again(project, sets, warm):
    folder = shutil.copytree(sets.folder, project / "lost-run")
    (folder / "evaluations/other-topic/step-4.json").unlink()
    (finding,) = expspec("verify", sets.spec, folder, "--json").findings("unverified")
    assert finding["field"] == "data.extra_eval.other-topic"
    scored = expspec("eval", folder, "--json")
    assert [own["dataset"] for own in scored.json["evaluations"]] == [None, "other-topic"]
    assert expspec("verify", sets.spec, folder).code == 0


def test_a_further_set_is_checked_for_overlap_and_for_its_rows(project):
    project.rows("leaks.jsonl", pairs(2))
    project.rows("bare.jsonl", [{"text": "w55 w54 w53"}])
    extra = {"leaks": {"path": "leaks.jsonl"}, "bare": {"path": "bare.jsonl"}}
    failures = project.validate("sft", MAIN | {"data.extra_eval": extra}).findings("fail")
    assert {(finding["rule"], finding["field"]) for finding in failures} == {
        ("held-out-disjoint", "data.extra_eval.leaks"),
        ("held-out-scorable", "data.extra_eval.bare"),
    }


def test_scores_on_a_holdout_compare_only_if_it_has_the_same_rows(project):
    def setup(changes):
        return Scoring.of(api.load(project.spec("sft", {"data.holdout": 4} | changes, name="holdout.yaml"))).setup

    assert setup({}) == setup({"seed": 1, "data.train.fraction": 0.5})
    assert setup({}) not in (setup({"data.holdout": 5}), setup({"data.train.path": "held.jsonl"}))


def test_a_name_that_would_leave_the_folder_is_refused(project):
    spec = project.spec("sft", MAIN | {"data.extra_eval": {"../up": {"path": "other.jsonl"}}}, pin=False)
    assert "starts with a letter" in expspec("validate", spec).text


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"data.extra_eval": {"other": {"path": "other.jsonl"}}}, "data.extra_eval"),
        (SETS | {"eval": {"scorer": {"builtin": "outside"}}}, "data.extra_eval"),
        (MAIN | {"eval": SAMPLED | {"samples": 3}}, "eval.samples"),
        (MAIN | {"eval": SAMPLED | {"temperature": 0, "samples": None}}, "eval.pass_at"),
        (MAIN | {"eval": {"pass_at": 2}}, "eval.pass_at"),
        (MAIN | {"eval": SAMPLED | {"pass_at": [], "pass_score": 2}}, "eval.pass_score"),
        (MAIN | {"eval": SAMPLED | {"rewards": True}}, "eval.rewards"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, changes, field):
    assert [finding["field"] for finding in project.validate("sft", changes).findings("fail")] == [field]


def test_the_estimate_is_the_share_of_all_sets_of_k_answers_with_a_right_one():
    for answers, right, k in itertools.product(range(1, 7), range(7), range(1, 7)):
        if max(right, k) <= answers:
            subsets = itertools.combinations([True] * right + [False] * (answers - right), k)
            assert pass_at(k, answers, right) == pytest.approx(fmean(map(any, subsets)))


def test_the_estimate_is_unbiased_and_its_interval_covers_the_true_rate():
    generator, truth = random.Random(0), 1 - 1 / 5  # for a chance that is uniform over the rows, and k = 4
    estimates = []
    for _ in range(200):
        chances = [generator.random() for _ in range(60)]
        items = [Item(str(p), None, samples=[generator.random() < p for _ in range(8)]) for p in chances]
        estimates.append(estimate(passing(items, 4, 1, False)))
    assert fmean(own.mean for own in estimates) == pytest.approx(truth, abs=0.01)
    assert fmean(own.low <= truth <= own.high for own in estimates) > 0.9


def test_answers_without_a_score_are_left_out_and_lower_scores_can_pass():
    items = [Item("a", None, samples=[0.1, None, 0.9]), Item("b", None, samples=[0.1, None, None])]
    assert [item.score for item in passing(items, 2, 0.2, True)] == [1, None]


def test_pass_at_k_comes_from_the_sampled_answers(sampled):
    last = sampled.verified().json["evaluations"][-1]
    samples = [
        item["samples"] for item in json.loads((sampled.folder / "evaluations/step-2.json").read_text())["items"]
    ]
    assert {len(own) for own in samples} == {6} and any(0 < sum(own) < 6 for own in samples)
    one, four = (last["pass_at"][k]["pooled"] for k in ("1", "4"))
    assert one["mean"] == pytest.approx(last["pooled"]["mean"])
    assert four["mean"] == pytest.approx(fmean(any(some) for own in samples for some in itertools.combinations(own, 4)))
    assert one["mean"] < four["mean"] and four["low"] <= four["mean"] <= four["high"]
    assert {"eval.pass_at", "eval.samples", "eval.rewards"} <= assert_every_field_is_noticed(sampled)


def test_repeats_from_another_program_are_samples(project, sets, tmp_path):
    folder = shutil.copytree(sets.folder, tmp_path / "run")
    spec = project.spec("sft", {"eval": {"pass_at": 2}}, name="outside.yaml")
    rows = [{"id": row, "repeat": repeat, "score": repeat < row} for row in range(3) for repeat in range(3)]
    result = expspec("eval", folder, "--spec", spec, "--scores", project.rows("judged.jsonl", rows), "--json")
    assert result.json["evaluations"][0]["pass_at"]["2"]["pooled"]["mean"] == pytest.approx((0 + 2 / 3 + 1) / 3)


def test_each_reward_has_its_own_score_before_its_weight(rewarded):
    first, last = rewarded.verified().json["evaluations"]
    odd, short = (last["rewards"][name]["pooled"]["mean"] for name in ("odd", "short"))
    assert 2 * odd + short == pytest.approx(last["pooled"]["mean"])
    assert last["rewards"]["odd"]["gain"]["mean"] == pytest.approx(odd - first["rewards"]["odd"]["pooled"]["mean"])


def test_a_gain_in_the_training_reward_is_called_that(rewarded):
    last = rewarded.verified().json["evaluations"][-1]
    assert last["gain"]["low"] > 0
    assert (last["training_reward"], last["improved"]) == (True, False)
    text = expspec("verify", rewarded.spec, rewarded.folder).text
    assert "Held-out training reward" in text and "Each reward on held-out prompts" in text


def test_another_scorer_is_independent_and_can_report_the_rewards_too(sampled):
    last = sampled.verified().json["evaluations"][-1]
    assert (last["training_reward"], list(last["rewards"])) == (False, ["odd", "short"])


@pytest.mark.parametrize(("weight", "trained_on"), [(1, True), (0, False)])
def test_a_scorer_that_is_also_a_reward_is_the_training_reward_unless_it_has_no_weight(project, weight, trained_on):
    rewards = [{"function": "rewards.py:odd"}, {"function": "rewards.py:short", "weight": weight}]
    changes = MAIN | {"train.steps": 1, "grpo.rewards": rewards, "eval.scorer": {"function": "rewards.py:short"}}
    run = train(project.spec("grpo", changes, name=f"same-{weight}.yaml"))
    assert api.verify(run.spec, run.folder).details["evaluations"][-1]["training_reward"] == trained_on
