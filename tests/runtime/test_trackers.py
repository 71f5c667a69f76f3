"""Logging to W&B, MLflow and trackio, with the real packages on local stores. Each skips without its package."""

import importlib.util
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from expspec import api
from support.heldout import held_out_rows
from support.runs import Run, at_step, same_weights, train

SECRET = "tr4cker-Passw0rd-9f3a1c"
HELD_OUT = {"data.eval": {"path": "held.jsonl"}, "eval.every": 2}


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"{package} is not installed")


def query(database, statement):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(statement).fetchall()


def tracked(project, tracker, method, env):
    """Train with a tracker. Checks that it changes no weight, and that no file of the run has its password."""
    project.rows("held.jsonl", held_out_rows(4))
    logging = {"logging": {"report_to": tracker, "project": "sums", "run_name": "first"}}
    changes = HELD_OUT | ({"eval.temperature": 1} if method == "grpo" else {})
    spec, folder = project.spec(method, changes | logging), project / "run"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "TRACKIO_"))}
    inherited["MLFLOW_DISABLE_TELEMETRY"] = "true"
    command = [sys.executable, "-m", "expspec", "run", spec, "--run-dir", folder]  # trackers read `env` on import
    done = subprocess.run(command, env=inherited | env, capture_output=True, text=True, check=False)
    run = Run(spec, folder, [done.returncode], done.stderr)
    scores = {own["step"]: own["pooled"]["mean"] for own in run.verified().json["evaluations"]}
    plain = train(project.spec(method, changes, name="plain.yaml"))
    assert run.record.last("begin")["observed"]["logging.report_to"] == [tracker]
    assert same_weights(run.folder / "model", plain.folder / "model")
    assert [file for file in run.folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()] == []
    return run, scores


@pytest.mark.parametrize("tracker", ["mlflow", "trackio"])
def test_the_bundle_requires_the_tracker(project, tmp_path, tracker):
    api.compile(project.spec("sft", {"logging.report_to": tracker}), tmp_path / "bundle")
    lines = (tmp_path / "bundle/requirements.txt").read_text().splitlines()
    assert tracker in [line.partition("==")[0] for line in lines]


@pytest.mark.slow
@needs("mlflow")
def test_mlflow_gets_every_step_and_the_held_out_scores(project):
    env = {"MLFLOW_TRACKING_PASSWORD": SECRET}
    run, scores = tracked(project, "mlflow", "sft", env)
    database = run.folder / "mlflow.db"
    runs = query(database, "select e.name, r.name, r.status from runs r join experiments e using (experiment_id)")
    assert runs == [("sums", "first", "FINISHED")]
    assert query(database, "select value from tags where key = 'expspec.digest'") == [(api.load(run.spec).digest,)]
    losses = dict(query(database, "select step, value from metrics where key = 'loss'"))
    assert losses == pytest.approx({step.step: step.loss for step in run.record.steps}, rel=1e-4)
    assert dict(query(database, "select step, value from metrics where key = 'eval_held_out/loss'")) == scores


@pytest.mark.slow
@needs("trackio")
def test_trackio_gets_every_step_and_the_held_out_scores(project, tmp_path):
    env = {"TRACKIO_DIR": str(tmp_path / "trackio"), "TRACKIO_WRITE_TOKEN": SECRET}
    run, scores = tracked(project, "trackio", "grpo", env)
    found = query(tmp_path / "trackio/sums.db", "select metrics from metrics where run_name = 'first'")
    rows = [json.loads(text) for (text,) in found]

    def curve(name):
        return {row["train/global_step"]: row[name] for row in rows if name in row}

    rewards = {step.step: step.metrics["rewards/odd/mean"] for step in run.record.steps}
    assert curve("train/rewards/odd/mean") == pytest.approx(rewards)
    assert curve("eval/held_out/reward") == curve("eval/held_out/rewards/odd") == scores


@pytest.mark.slow
@needs("wandb")
def test_a_resume_continues_the_wandb_run(project):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    env |= dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), project / "wandb-home")
    spec = project.spec("sft", {"logging.report_to": "wandb", "lora": {"dropout": 0.1}})
    says = at_step(4, "import wandb; print('resume:', os.environ.get('WANDB_RESUME'), wandb.run.id, flush=True)")
    train(spec, before=at_step(2, "os.kill(os.getpid(), signal.SIGTERM)"), env=env)
    run, other = train(spec, resume=True, before=says, env=env), train(spec, project / "other", env=env)
    ids = [{file.stem for file in own.folder.glob("wandb/offline-run-*/*.wandb")} for own in (run, other)]
    first = json.loads((run.folder / "trackers.json").read_text())["wandb"]
    assert ids[0] == {f"run-{first}"} != ids[1] and f"resume: allow {first}" in run.log, run.log
    assert len(run.verified().json["segments"]) == 2 and same_weights(run.folder / "model", other.folder / "model")


@pytest.mark.slow
@needs("mlflow")
def test_a_resume_continues_the_mlflow_run_if_the_store_has_it(project):
    """Each launch makes the run longer, which changes a parameter that MLflow has stored."""
    changes = {"logging.report_to": "mlflow", "train.schedule": "constant", "train.save_every": 2}
    env = {"MLFLOW_DISABLE_TELEMETRY": "true"}
    for steps in (2, 4):
        run = train(project.spec("sft", changes | {"train.steps": steps}), resume=True, env=env)
    found = query(run.folder / "mlflow.db", "select run_uuid, step from metrics where key = 'loss' order by step")
    first = json.loads((run.folder / "trackers.json").read_text())["mlflow"]
    assert found == [(first, step) for step in (1, 2, 3, 4)], run.log
    (run.folder / "trackers.json").write_text(json.dumps({"mlflow": "0" * 32}))
    train(project.spec("sft", changes | {"train.steps": 6}), resume=True, env=env).verified()
    assert query(run.folder / "mlflow.db", "select count(*) from runs") == [(2,)]


@pytest.mark.slow
@needs("trackio")
def test_a_resume_continues_the_trackio_run(project, tmp_path):
    changes = {
        "logging": {"report_to": "trackio", "project": "sums"},
        "train.schedule": "constant",
        "train.save_every": 2,
    }
    for steps in (2, 4):
        spec = project.spec("sft", changes | {"train.steps": steps})
        command = [sys.executable, "-m", "expspec", "run", spec, "--run-dir", project / "run", "--resume"]
        subprocess.run(command, env=os.environ | {"TRACKIO_DIR": str(tmp_path / "trackio")}, check=True)
    found = [
        (run, json.loads(text))
        for run, text in query(tmp_path / "trackio/sums.db", "select run_id, metrics from metrics")
    ]
    assert sorted(row["train/global_step"] for _, row in found if "train/loss" in row) == [1, 2, 3, 4]
    assert len({run for run, _ in found}) == 1
