"""`expspec ls`, and the progress that a job prints."""

import os
import shutil
import time

import pytest

from expspec.bundle.claim import claimed
from expspec.record.events import Begin, Start
from expspec.record.writer import RecordWriter
from expspec.runtime import progress
from support.cli import ROOT, expspec
from support.record import rewrite, step
from support.runs import at_step, killed_at, train


def listed(folder):
    return {os.path.relpath(run["path"], folder): run for run in expspec("ls", folder, "--json").json["runs"]}


@pytest.fixture(scope="module")
def runs(shared_project):
    folder, spec = shared_project / "runs", shared_project.spec("sft", {"train.save_every": 2})
    train(spec, folder / "killed", before=killed_at(3))
    train(spec, shutil.copytree(folder / "killed", folder / "study/resumed"), resume=True).verified()
    train(spec, folder / "paused", before=at_step(1, "os.kill(os.getpid(), signal.SIGTERM)"))
    train(spec, folder / "failed", before=at_step(2, "raise ValueError('no luck')"))
    return folder


def test_each_run_has_its_state_and_the_verdict_and_counts_of_verify(runs):
    found = listed(runs)
    assert [(name, run["state"], run["step"], run["planned_steps"]) for name, run in found.items()] == [
        ("failed", "failed", 2, 4),
        ("killed", "killed", 3, 4),
        ("paused", "paused", 1, 4),
        ("study/resumed", "finished", 4, 4),
    ]
    for name, run in found.items():
        verified = expspec("verify", runs / name, runs / name, "--json").json
        assert all(run[key] == verified[key] for key in ("verdict", "digest", "updates")) and run["name"] == "tiny-sft"
    assert "no luck" in found["failed"]["cause"]


def test_a_run_that_is_going_shows_the_age_of_its_last_step(runs, tmp_path, monkeypatch):
    folder = shutil.copytree(runs / "killed", tmp_path / "runs/going")
    with claimed(folder):
        assert listed(folder)["."]["state"] == "starting"
    writer = RecordWriter(folder)
    writer.claim()
    os.utime(writer.path, (time.time() - 600,) * 2)
    monkeypatch.chdir(tmp_path)
    assert expspec("ls").out.splitlines()[2].split()[:8] == [
        "runs/going",
        "running",
        "-",
        "3/4",
        "3",
        "10",
        "min",
        "ago",
    ]
    writer.close()


def test_other_records_and_folders_do_not_stop_the_list(runs, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "run-10")
    rewrite(shutil.copytree(runs / "study/resumed", tmp_path / "run-9"), lambda event: dict(reversed(event.items())))
    for name in ("script", "damaged", "empty"):
        (tmp_path / name).mkdir()
    (tmp_path / "empty/loop").symlink_to(tmp_path / "empty")
    (tmp_path / "damaged/record.jsonl").write_bytes(
        b'\xff\n[]\n{"event":"start","plan":{"spec":3}}\n{"event":"step","st'
    )
    writer = RecordWriter(tmp_path / "script")
    for event in (Start(format=1), Begin(resumed_from=0, steps=2), step(1), step(2, effective=False)):
        writer.write(event)
    writer.close()
    assert [(name, run["verdict"], run["updates"]["effective"]) for name, run in listed(tmp_path).items()] == [
        ("damaged", "fail", 0),
        ("run-9", "pass", 4),
        ("run-10", "pass", 3),
        ("script", "unverified", 1),
    ]
    assert (expspec("ls", tmp_path / "empty").out[:7], expspec("ls", tmp_path / "absent").code) == ("No runs", 2)


def test_a_log_gets_regular_lines_with_an_eta_over_whole_rollouts(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    bar, now[0] = progress.ProgressBar(400, 100, 100, steps_per_rollout=2), 900.0
    for number in range(101, 110):
        now[0] += 19 if number % 2 else 1
        bar.show(step(number, loss=0.5))
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines] == ["101/400", "103/400", "107/400"]
    assert "ETA" not in lines[0] and lines[1] == "step 103/400  effective 103  loss 0.500  10 s/step  ETA 50 min"
