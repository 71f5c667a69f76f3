"""`expspec eval` on real runs."""

import shutil

import pytest

from expspec.features.evaluation.summaries import held_out
from support.cli import expspec
from support.heldout import SCORERS, held_out_rows
from support.runs import train

HELD_OUT = {"data.eval": {"path": "held.jsonl"}, "train.save_every": 2, "train.learning_rate": 0.03}
OUTSIDE = {"eval": {"judge": "rubric 2"}, "expect": {"min_score": 0.5, "min_gain": 0.2}}


@pytest.fixture(scope="module")
def project(shared_project):
    shared_project.rows("held.jsonl", held_out_rows(7))
    shared_project.write("scorers.py", SCORERS)
    return shared_project


@pytest.fixture(scope="module")
def runs(project):
    answers = {"eval": {"scorer": {"function": "scorers.py:noisy"}, "every": 2}, "grpo.kl_beta": 0.01}
    specs = {
        "adapter": project.spec("sft", HELD_OUT | {"lora": {"rank": 4}, "eval.every": 2}, name="adapter.yaml"),
        "full": project.spec("grpo", HELD_OUT | answers, name="full.yaml"),
        "outside": project.spec("sft", OUTSIDE, name="outside.yaml"),
    }
    return {name: train(spec) for name, spec in specs.items()}


@pytest.fixture
def copy(runs, request):
    """A run's copy beside it, from where the paths in its record still lead to its inputs."""
    return lambda name: shutil.copytree(runs[name].folder, runs[name].folder.with_name(f"{name}-{id(request.node)}"))


def scores(result):
    assert result.code == 0, result.text
    return [item["score"] for item in result.json["evaluations"][0]["items"]]


def in_job(run, step):
    return next([item.score for item in s.items] for s in held_out(run.folder)[0] if s.step == step)


@pytest.mark.parametrize(("name", "step"), [("adapter", None), ("adapter", 2), ("adapter", 0), ("full", None)])
def test_saved_weights_score_as_they_did_in_the_job(runs, copy, warm, name, step):
    folder = copy(name)
    shutil.rmtree(folder / "evaluations")
    result = expspec("eval", folder, "--json", *([] if step is None else ["--step", step]))
    assert scores(result) == pytest.approx(in_job(runs[name], 4 if step is None else step), rel=1e-5)
    assert in_job(runs[name], 0) != in_job(runs[name], 4)
    assert [summary.step for summary in held_out(folder)[0]] == [4 if step is None else step]


@pytest.mark.slow
def test_the_command_scores_in_a_process_of_its_own(runs, copy):
    assert scores(expspec("eval", copy("adapter"), "--json")) == pytest.approx(in_job(runs["adapter"], 4), rel=1e-5)


def test_a_spec_gives_held_out_rows_to_a_run_that_had_none_or_to_a_bare_model(project, runs, copy, warm):
    spec, folder = project.spec("sft", {"data.eval": {"path": "held.jsonl"}}, name="later.yaml"), copy("outside")
    of_the_run = scores(expspec("eval", folder, "--spec", spec, "--json"))
    before = sorted((folder / "model").iterdir())
    assert scores(expspec("eval", folder / "model", "--spec", spec, "--json")) == of_the_run
    assert sorted((folder / "model").iterdir()) == before
    assert of_the_run != pytest.approx(in_job(runs["adapter"], 0))


def test_an_adapter_is_not_scored_under_a_spec_that_would_drop_some_of_it(project, copy, warm):
    spec = project.spec("sft", HELD_OUT | {"lora": {"rank": 4, "targets": ["q_proj"]}}, name="narrow.yaml")
    result = expspec("eval", copy("adapter"), "--spec", spec)
    assert (result.code, "is not the one that `lora` describes" in result.text) == (1, True)


def test_rows_that_leak_are_not_scored_later_either(project, copy, warm):
    spec = project.spec("sft", {"data.eval": {"path": "pairs.jsonl"}}, name="leaks.yaml")
    assert expspec("eval", copy("outside"), "--spec", spec, "--json").rules("fail") == {"held-out-disjoint"}


def test_outside_scores_leave_out_empty_judgements_and_settle_what_expect_demands(project, runs, copy):
    folder, spec = copy("outside"), runs["outside"].spec
    assert expspec("verify", spec, folder, "--json").rules("unverified") == {"score-as-expected"}
    final = project.write("final.csv", "\ufeffid;score;category\r\na;1;x\r\nb;;x\r\nc;0.5;y\r\nd;N/A;y\r\ne;0.6;y\r\n")
    pooled = expspec("eval", folder, "--scores", final, "--json").json["evaluations"][0]["pooled"]
    assert (pooled["mean"], pooled["items"], pooled["left_out"]) == (pytest.approx(0.7), 3, 2)
    assert expspec("verify", spec, folder).code == 3
    base = project.rows("base.jsonl", [{"id": name, "score": 0.25} for name in "abcd"] + [{"id": "e", "score": None}])
    for _ in range(2):
        assert expspec("eval", folder, "--scores", base, "--step", 0).code == 0
    result = expspec("verify", spec, folder, "--json")
    first, last = result.json["evaluations"]
    assert (result.code, len(first["repeats"]), last["gain"]["mean"], last["gain"]["items"]) == (3, 1, 0.5, 2)
    assert all("without a score did badly" in finding["message"] for finding in result.findings("unverified"))
    expspec("eval", folder, "--scores", project.rows("all.jsonl", [{"id": name, "score": 1} for name in "abcde"]))
    expspec("eval", folder, "--scores", project.rows("e.jsonl", [{"id": "e", "score": 0.25}]), "--step", 0)
    assert expspec("verify", spec, folder).code == 0


def test_another_judges_scores_do_not_meet_the_contract(project, runs, copy):
    folder = copy("outside")
    result = expspec("eval", folder, "--scores", project.rows("s.jsonl", [{"score": 1}]), "--judge", "a lenient one")
    assert "`expect` ignores them" in result.text
    assert len(expspec("verify", runs["outside"].spec, folder, "--json").findings("unverified")) == 2


def test_scores_go_stale_with_the_weights_and_altered_weights_get_none(project, runs, copy):
    folder, file = copy("outside"), project.rows("s.jsonl", [{"score": 1}, {"score": 0}])
    expspec("eval", folder, "--scores", file)
    assert len(held_out(folder)) == 1
    shutil.copyfile(project / "base/model.safetensors", folder / "model/model.safetensors")
    assert held_out(folder) == []
    assert "scores-match-weights" in expspec("verify", runs["outside"].spec, folder, "--json").rules("warn")
    assert expspec("eval", folder, "--scores", file).code == 1


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("id,value\na,1\n", None, "no column `score`"),
        ("id,score\na,1\nb,good\n", 3, "not a usable number"),
        ('id,score\na,"1,500"\n', 2, "ambiguous"),
        ("id,score\na,1\na,0\n", 3, "already has a score, on line 2"),
        ("id,score\na,1\n,0\n", 3, "has no `id`"),
        ("id,score\na,\n", None, "Every score in the file is empty"),
        ("arm,id,score\nx,a,1\ny,a,1\n", None, "several arms"),
        ("", None, "no rows"),
    ],
)
def test_a_bad_file_of_scores_is_refused_with_its_line_and_nothing_is_kept(project, runs, content, line, words):
    result = expspec("eval", runs["outside"].folder, "--scores", project.write("bad.csv", content), "--json")
    assert (result.code, result.findings()[0]["line"]) == (2, line)
    assert words in result.err
    assert not (runs["outside"].folder / "evaluations").exists()


def test_what_cannot_be_scored_says_what_can(project, runs):
    assert "`--step` can be 0, 2 or 4" in expspec("eval", runs["adapter"].folder, "--step", 3).err
    assert "--scores FILE" in expspec("eval", runs["outside"].folder).err
    assert "--spec SPEC" in expspec("eval", project / "base").err
