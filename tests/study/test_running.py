"""`expspec run` on a study, and studies of seeds alone."""

import signal

import pytest

from support.cli import expspec
from support.forked import fork_jobs
from support.launching import EXPSPEC, Started
from support.project import pairs, prompts
from support.runs import at_step, killed_at

HEAD = "expspec: 1\nstudy: trial\nbase: spec.yaml\n"


@pytest.fixture(autouse=True)
def _inside(project, monkeypatch):
    monkeypatch.chdir(project.folder)


def verdicts(result):
    return {run["name"]: run["verdict"] for run in result.json["runs"]}


def test_seeds_alone_go_on_after_a_failure_stop_when_asked_and_resume(project, monkeypatch):
    project.rows("held.jsonl", pairs(60)[56:])
    project.spec("sft", {"data.eval.path": "held.jsonl"})
    project.write("study.yaml", HEAD + "seeds: [0, 1, 2]\n")
    command = ["run", "study.yaml", "--set", "train.steps=2", "--json"]
    fork_jobs(monkeypatch, {"s0": killed_at(1), "s1": at_step(1, "os.kill(os.getpid(), signal.SIGTERM)")})
    result = expspec(*command)
    assert (result.code, verdicts(result)) == (1, {"s0": "fail", "s1": "unverified", "s2": "unverified"})
    assert not (project / "runs/trial/s2").exists()

    noted = fork_jobs(monkeypatch)
    assert (expspec(*command).code, noted) == (2, [])
    result = expspec(*command, "--resume")
    assert (result.code, [run["updates"]["steps"] for run in result.json["runs"]]) == (0, [2, 2, 2])
    assert "`expspec compare study.yaml runs/trial --set train.steps=2`" in result.json["summary"]
    assert (expspec(*command, "--resume").code, len(noted)) == (0, 6)

    compared = expspec("compare", "study.yaml", "runs/trial", "--set", "train.steps=2", "--json")
    assert (compared.code, compared.rules("warn")) == (0, set())
    assert list(compared.json["arms"][0]["seeds"]) == ["0", "1", "2"] and "Over 3 seeds" in compared.json["summary"]
    assert expspec("report", "study.yaml", "runs/trial").code == 0


def test_sigterm_to_the_command_starts_no_further_run(project):
    project.spec("sft", {"target.setup": 'touch "$run_dir.began"; sleep 600'})
    project.write("study.yaml", HEAD + "seeds: [0, 1]\n")
    with Started(*EXPSPEC, "run", project / "study.yaml", "--run-dir", project / "out", "--json") as job:
        job.reaches(project / "out/s0.began")
        job.signal_group(signal.SIGTERM)
        result = job.result()
    assert (result.code, (project / "out/s1").exists()) == (3, False)


def test_a_schedulers_jobs_are_all_queued_first_and_seeds_can_be_set(project, monkeypatch):
    project.spec("sft", {"train.steps": 1})
    project.write("study.yaml", HEAD + "vary: lora\nseeds: [0, 1]\narms: {full: {}, small: {lora.rank: 2}}\n")
    noted = fork_jobs(monkeypatch, detached=True)
    result = expspec("run", "study.yaml", "--run-dir", "out", "--set", "seeds=[7]", "--json")
    assert verdicts(result) == {"full-s7": "pass", "small-s7": "pass"}
    assert [action for action, _ in noted] == ["submit", "submit", "follow", "follow"]


def test_an_invalid_arm_stops_the_study_before_any_run(project):
    project.spec("sft")
    project.write("study.yaml", HEAD + "vary: train\ngrid: {train.learning_rate: [1e-3, 0]}\n")
    assert (expspec("run", "study.yaml").code, (project / "runs").exists()) == (1, False)
    project.write("study.yaml", HEAD + "grid: {train.steps: [1, 2]}\n")
    assert "Add `vary: [train.steps]`" in expspec("run", "study.yaml").out


def test_a_sweep_of_a_rewards_weight_is_told_to_fix_the_scorer(project):
    project.rows("held.jsonl", prompts(60)[56:])
    rewards = [{"function": f"rewards.py:{name}"} for name in ("odd", "short")]
    project.spec("grpo", {"grpo.rewards": rewards, "data.eval.path": "held.jsonl"})
    project.write("study.yaml", HEAD + "vary: grpo.rewards.1.weight\ngrid: {grpo.rewards.1.weight: [0.5, 1, 2]}\n")
    for command in ("validate", "compare"):
        (failure,) = expspec(command, "study.yaml", "--json").findings("fail")
        assert "`grpo.rewards.1.weight`" in failure["message"] and len(failure["message"]) < 200
        assert "eval: {scorer:" in failure["fix"] and "vary" not in failure["fix"]
    assert expspec("validate", "study.yaml", "--set", "eval.scorer.function=rewards.py:odd").code == 0
