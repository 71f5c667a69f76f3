"""The local launcher, with real processes and the real trainer."""

import shutil
import signal
import sys

import pytest

from expspec.record.writer import is_running
from support.cli import expspec
from support.launching import EXPSPEC, HOSTILE, Started, compiled, finished, held_spec, is_gone, noted, stand_ins, until
from support.project import Project
from support.record import read_record
from support.runs import same_weights, train


def _paused(result, step):
    assert (result.code, result.json["verdict"]) == (3, "unverified"), result.text
    assert result.json["updates"]["steps"] == step
    assert "Traceback" not in result.err


def test_sigterm_then_sigkill_then_a_moved_bundle_give_the_unbroken_run(tmp_path, tiny_model):
    project = Project.create(tmp_path / HOSTILE / "project", tiny_model)
    spec, run = held_spec(project, {"name": HOSTILE, "train.save_every": 1}), tmp_path / HOSTILE / "the run"
    command, held = [*EXPSPEC, "run", spec, "--run-dir", run, "--json"], {"HOLD_AFTER": "0 2"}

    with Started(*command, env=held, cwd=tmp_path) as job:
        job.reaches(run / "held-0")
        job.process.terminate()
        _paused(job.result(), 1)

    with Started(*command, "--resume", env=held, cwd=tmp_path) as job:
        job.reaches(lambda: len(read_record(run).segments) == 2 and (run / "held-2").exists())
        second = expspec("run", spec, "--run-dir", run, "--resume")
        assert second.code == 2 and "still going" in second.err
        job.process.kill()
        until(lambda: is_gone(int((run / "held-2").read_text())), "the trainer to die with the command", 60)
    until(lambda: not is_running(run), "the dead trainer's lock on the record to be released", 60)
    assert "job-completes" in expspec("verify", spec, run, "--json").rules("fail")

    moved = shutil.move(compiled(spec), tmp_path / HOSTILE / "-moved")
    (project / "rewards.py").rename(project / "elsewhere.py")
    result = finished("bash", moved / "launch.sh", "../the run", "--resume", cwd=project.folder)
    assert result.code == 0, result.text
    assert [segment.resumed_from for segment in read_record(run).segments] == [0, 1, 2]

    (project / "elsewhere.py").rename(project / "rewards.py")
    assert same_weights(run / "model", train(spec).folder / "model")
    again = expspec("run", spec, "--run-dir", run, "--resume", "--json")
    assert again.code == 0 and "nothing to resume" in again.err
    assert not list(tmp_path.rglob("PWNED"))


@pytest.mark.slow
def test_two_ranks_save_on_sigterm_to_the_group_and_finish_under_launch_sh(project):
    spec, run = held_spec(project, {"target.devices_per_node": 2}), project / "run"
    with Started(*EXPSPEC, "run", spec, "--run-dir", run, "--json", env={"HOLD_AFTER": 1}) as job:
        job.reaches(run / "held-1")
        job.signal_group(signal.SIGTERM)
        _paused(job.result(), 2)
    result = finished("bash", compiled(spec) / "launch.sh", run, "--resume")
    assert result.code == 0, result.text
    assert "4 effective updates" in result.out
    assert [event["ranks"] for event in read_record(run).events("begin")] == [2, 2]


@pytest.mark.slow
def test_two_ranks_die_with_the_group_and_resume(project):
    spec, run = held_spec(project, {"target.devices_per_node": 2, "train.save_every": 1}), project / "run"
    with Started(*EXPSPEC, "run", spec, "--run-dir", run, env={"HOLD_AFTER": 2}) as job:
        job.reaches(run / "held-2")
        job.signal_group(signal.SIGKILL)
        until(lambda: is_gone(int((run / "held-2").read_text())), "the ranks to die with the group", 60)
    result = finished(*EXPSPEC, "run", spec, "--run-dir", run, "--resume", "--json")
    assert result.code == 0, result.text
    assert [segment["resumed_from"] for segment in result.json["segments"]] == [0, 2]


def test_a_second_ctrl_c_ends_a_job_that_does_not_save(project, tmp_path):
    run, variables = project / "run", stand_ins(tmp_path / "stand-ins") | {"STAND_IN": "hangs"}
    with Started("bash", compiled(project.spec()) / "launch.sh", run, env=variables) as job:
        job.reaches(run / "node-0.json")
        job.signal_group(signal.SIGINT)
        job.reaches(run / "stop-requested")
        assert not is_gone(noted(run)["pid"])
        job.signal_group(signal.SIGINT)
        result = job.result()
    assert result.code == 1 and "Traceback" not in result.err and is_gone(noted(run)["pid"])


def test_sigterm_before_the_run_is_prepared_leaves_no_run(project):
    spec = project.spec("grpo", {"target.setup": 'touch "$run_dir.began"; sleep 600'})
    with Started(*EXPSPEC, "run", spec, "--run-dir", project / "run", "--json") as job:
        job.reaches(project / "run.began")
        job.signal_group(signal.SIGTERM)
        result = job.result()
    assert (result.code, result.json["verdict"]) == (3, "unverified") and read_record(project / "run") is None


def test_a_refusal_at_the_start_is_reported_with_the_jobs_own_findings(project, monkeypatch):
    monkeypatch.setenv("EXPSPEC_PYTHON", sys.executable)
    monkeypatch.chdir(project.folder)
    spec = project.spec("grpo", {"target.setup": "tail -1 prompts.jsonl >> prompts.jsonl"})
    result = expspec("run", spec, "--json")
    assert result.code == 1
    [finding] = result.findings("fail")
    assert (finding["rule"], finding["field"], finding["file"]) == ("pin-holds", "data.train.sha256", "spec.yaml")
    assert {entry.name for entry in (project / "runs/tiny-grpo").iterdir()} == {"bundle", "refusal.json"}


def test_a_missing_secret_stops_the_job_before_it_starts(project):
    result = expspec("run", project.spec("grpo", {"target.secrets": "NOT_SET"}), "--run-dir", project / "run", "--json")
    assert result.code == 2
    assert "lacks NOT_SET" in result.findings("fail")[0]["message"]


@pytest.mark.parametrize("name", ["notes.txt", "bundle/notes.txt", "record.jsonl"])
def test_a_folder_with_other_files_is_left_alone(project, name):
    kept, spec = project.write(f"run/{name}", "mine\n"), project.spec()
    assert expspec("run", spec, "--run-dir", project / "run").code == 2
    assert finished("bash", compiled(spec) / "launch.sh", project / "run").code == 2
    assert [path for path in (project / "run").rglob("*") if path.is_file()] == [kept]
    assert kept.read_text() == "mine\n"


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"target.launcher": "kubernetes"}, "kubectl apply"),
        ({"target.launcher": "skypilot"}, "sky launch"),
        ({"target.nodes": 2}, "EXPSPEC_NODE_RANK"),
    ],
)
def test_a_target_that_cannot_start_from_here_says_what_to_do(project, changes, advice):
    spec, run = project.spec("grpo", changes), project / "run"
    for result in (expspec("run", spec, "--run-dir", run), finished("bash", compiled(spec) / "launch.sh", run)):
        assert result.code == 2 and advice in result.err
    assert not run.exists()
