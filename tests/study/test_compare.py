"""`expspec compare`, on specs with published scores and on real runs."""

import shutil
import sys

import pytest

from expspec.spec import loader
from expspec.spec.study import load_study
from support.cli import ROOT, expspec
from support.heldout import ANSWERED, held_out_rows
from support.project import pairs
from support.runs import killed_at, train

EVOGAME = ROOT / "specs" / "evogame"
STUDY = """expspec: 1
study: rates
base: spec.yaml
vary: train.learning_rate
seeds: [0, 1]
arms: {slow: {train.learning_rate: 1e-4}, fast: {train.learning_rate: 2e-2}}
"""


def confounds(result):
    return [confound["field"] for confound in result.json["confounds"]]


@pytest.fixture(scope="module")
def project(shared_project):
    shared_project.rows("same.jsonl", [row | {"completion": ANSWERED} for row in pairs(32)])
    shared_project.rows("held.jsonl", [row | {"completion": ANSWERED} for row in held_out_rows(12)])
    data = {"train": {"path": "same.jsonl"}, "eval": {"path": "held.jsonl"}}
    shared_project.spec("sft", {"data": data, "eval": {"category": "kind"}})
    shared_project.write("study.yaml", STUDY)
    return shared_project


@pytest.fixture(scope="module")
def runs(project):
    for cell in load_study(project / "study.yaml").cells:
        spec = cell.contract.spec
        text = f"extends: spec.yaml\nname: {spec.name}\nseed: {spec.seed}\n"
        path = project.write(f"{cell.name}.yaml", f"{text}train: {{learning_rate: {spec.train.learning_rate}}}")
        train(path, project / "runs" / cell.name).verified()
    return project / "runs"


@pytest.fixture
def copies(runs, request):
    return shutil.copytree(runs, runs.with_name(f"runs-{id(request.node)}"))


@pytest.mark.parametrize("as_study", [True, False])
def test_evogames_published_order_is_unresolved_and_confounded_by_the_teacher_and_max_tokens(as_study):
    arms = [EVOGAME / "study.yaml"] if as_study else [*sorted(EVOGAME.glob("s[123]-*.yaml")), "--vary", "data.train"]
    result = expspec("compare", *arms, "--scores", EVOGAME / "published-scores.csv", "--json")
    assert (result.code, confounds(result)) == (1, ["sft.max_tokens", "data.train.labeller"])
    assert (result.json["winner"], [pair["resolved"] for pair in result.json["pairs"]]) == (None, [False] * 6)
    assert all(word in result.json["summary"] for word in ("unresolved", "teacher", "max_tokens"))
    means = sorted(arm["score"]["mean"] for arm in result.json["arms"])
    assert means == pytest.approx([0.32525, 0.34825, 0.47525, 0.4855])


def test_one_adapter_evaluated_twice_sets_its_noise_beside_the_difference(tmp_path):
    runs = [("gen", 1, 0.0), ("gen", 2, 0.149), ("gen-plan", 1, 0.2)]
    lines = [f"{arm},{repeat},{task},{score}" for arm, repeat, score in runs for task in "abcd"]
    (tmp_path / "scores.csv").write_text("\n".join(["arm,repeat,task,score", *lines]))
    result = expspec("compare", EVOGAME / "first-round.yaml", "--scores", tmp_path / "scores.csv", "--json")
    assert (result.code, result.json["noise"]) == (3, pytest.approx(0.149 / 2**0.5))
    assert result.json["arms"][0]["runs"] == ["gen", "gen-replicate"]


def test_a_planted_large_effect_in_real_runs_has_a_winner(project, runs):
    result = expspec("compare", project / "study.yaml", runs, "--json")
    assert (result.code, result.json["winner"], result.rules("warn")) == (0, "fast", set())
    (pair,) = result.json["pairs"]
    means = {arm["name"]: arm["score"]["mean"] for arm in result.json["arms"]}
    assert pair["difference"]["mean"] == pytest.approx(means["slow"] - means["fast"])
    assert 0 < result.json["noise"] < pair["difference"]["low"]
    assert [(list(arm["seeds"]), list(arm["categories"])) for arm in result.json["arms"]] == [
        (["0", "1"], ["even", "odd"])
    ] * 2


def test_runs_need_no_study_and_one_seed_each_is_said_to_be_one(runs):
    result = expspec("compare", runs / "fast-s0", runs / "slow-s1", runs / "fast-s0", "--vary", "train.learning_rate")
    assert result.code == 0
    assert result.out.startswith("PASS  rates-fast scores best") and "arms-replicated" in result.out
    wrong = expspec("compare", runs, "--vary", "lora", "--json")
    assert (wrong.code, confounds(wrong), wrong.json["winner"]) == (1, ["train.learning_rate"], None)


def test_a_run_that_failed_verify_is_left_out_and_one_that_missed_a_score_is_not(project, copies):
    shutil.rmtree(copies / "fast-s1")
    train(project / "fast-s1.yaml", copies / "fast-s1", before=killed_at(2))
    shutil.rmtree(copies / "slow-s1")
    demanding = project.write("demanding.yaml", "extends: slow-s1.yaml\nexpect: {max_score: 0}")
    assert train(demanding, copies / "slow-s1").verify().code == 1
    result = expspec("compare", project / "study.yaml", copies, "--json")
    assert result.json["left_out"] == [str(copies / "fast-s1")]
    assert {arm["name"]: len(arm["runs"]) for arm in result.json["arms"]} == {"fast": 1, "slow": 2}
    alone = expspec("compare", copies / "fast-s1", copies / "slow-s0", "--vary", "train.learning_rate", "--json")
    assert (alone.code, alone.json["winner"]) == (3, None)


def test_the_judge_and_the_hardware_of_later_scores_are_confounds(project, copies):
    file = project.rows("judged.jsonl", [{"id": index, "score": index / 10} for index in range(5)])
    expspec("eval", copies / "fast-s0", "--scores", file, "--judge", "strict", "--hardware", "idle")
    expspec("eval", copies / "slow-s0", "--scores", file, "--judge", "lenient", "--hardware", "throttled")
    arguments = ("compare", copies / "fast-s0", copies / "slow-s0", "--vary", "train.learning_rate", "--json")
    assert expspec(*arguments).code == 0
    result = expspec(*arguments, "--scorer", "outside")
    assert (result.code, confounds(result)) == (1, ["eval.judge", "eval.hardware"])
    assert "loss and outside" in expspec(*arguments, "--scorer", "bleu").err


def test_scores_of_different_items_are_not_ranked(project, runs):
    project.rows("other.jsonl", held_out_rows(12))
    spec = project.write("elsewhere.yaml", "extends: slow-s0.yaml\ndata: {eval: {path: other.jsonl}}")
    expspec("pin", spec)
    result = expspec("compare", train(spec).folder, runs / "fast-s0", "--vary", "train.learning_rate", "--json")
    assert (result.code, confounds(result), result.json["pairs"]) == (1, ["data.eval"], [])


def test_without_scores_the_design_alone_is_judged_and_scipy_is_not_needed(project, runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    result = expspec("compare", project / "study.yaml", "--json")
    assert (result.code, result.json["pairs"], len(result.json["arms"])) == (0, [], 2)
    assert expspec("verify", project / "fast-s0.yaml", runs / "fast-s0").code == 0
    lacking = expspec("compare", project / "study.yaml", runs)
    assert (lacking.code, "pip install '.[stats]'" in lacking.err) == (2, True)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"seed": 5, "target.devices_per_node": 2, "train.save_every": 2}, []),
        ({"lora": {"rank": 4}}, ["lora"]),
        ({"trl.adam_beta2": 0.9}, ["trl.adam_beta2"]),
        ({"eval.judge": "another"}, ["eval.judge"]),
        ({"eval.hardware": "throttled"}, ["eval.hardware"]),
        ({"data.train.labeller": "another"}, ["data.train.labeller"]),
        ({"data.train.licence": "MIT", "data.train.origin": "a crawl"}, []),
        ({"data.train": [{"path": "same.jsonl", "labeller": "one"}] * 2}, []),
    ],
)
def test_every_other_experiment_difference_is_a_confound(project, changes, expected):
    common = {"eval": {"judge": "one"}, "data.train.labeller": "one"}
    a = project.spec("sft", common, name="a.yaml", pin=False)
    b = project.spec("sft", common | {"data.train.path": "same.jsonl"} | changes, name="b.yaml", pin=False)
    result = expspec("compare", a, b, "--vary", "data.train", "--json")
    assert (confounds(result), result.code, len(result.json["arms"])) == (expected, len(expected), 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fast-s0.yaml", "slow-s0.yaml"], "--vary FIELD"),
        (["fast-s0.yaml", "slow-s0.yaml", "--vary", "learning_rate"], "`train.learning_rate`?"),
        (["fast-s0.yaml", "--vary", "train"], "only one"),
        (["fast-s0.yaml", "nowhere", "--vary", "train"], "nowhere does not exist"),
        (["fast-s0.yaml", "base", "--vary", "train"], "neither a bundle nor a run"),
        (["study.yaml", "--scores", "names.csv"], "write slow and fast"),
    ],
)
def test_what_cannot_be_compared_says_why(project, runs, monkeypatch, arguments, words):
    monkeypatch.chdir(project.write("names.csv", "arm,id,score\nquick,a,1\n").parent)
    result = expspec("compare", *arguments)
    assert (result.code, words in result.err) == (2, True), result.text


@pytest.mark.parametrize(("argument", "is_shown"), [("passphrase", False), ("topic", True)])
def test_a_credential_stored_by_an_earlier_release_is_masked(project, monkeypatch, argument, is_shown):
    value, bundles = "FAKE0123456789abcdefFAKE", [project / f"{argument}-a", project / f"{argument}-b"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(loader, "secret_findings", lambda tree: [])
        for bundle, text in zip(bundles, (value, value[::-1]), strict=True):
            spec = project.spec("grpo", {"grpo.rewards.0.args": {argument: text}}, name=f"{bundle.name}.yaml")
            assert expspec("compile", spec, "--out", bundle).code == 0
    for vary in ("grpo.rewards", "train.learning_rate"):
        for flags in ((), ("--json",)):
            assert (value[:12] in expspec("compare", *bundles, "--vary", vary, *flags).text) == is_shown
