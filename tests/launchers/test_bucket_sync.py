"""The copy of a run in a bucket, for which a plain folder stands in."""

import shutil
import sys

import pytest

from expspec.bundle.launchers import bucket_sync
from expspec.bundle.launchers.bucket_sync import Copy
from expspec.core.hashing import files_below
from support.launching import compiled, finished
from support.runs import killed_at, same_weights, train


def test_a_run_that_lost_its_machine_resumes_from_the_bucket_to_the_same_weights(project, tmp_path):
    spec, bucket = project.spec("sft", {"train.save_every": 2}), tmp_path / "bucket/runs/name"
    whole, preempted = train(spec, project / "whole"), train(spec, project / "run", before=killed_at(3))
    Copy(preempted.folder, bucket).update()
    shutil.rmtree(preempted.folder)

    copy = Copy(project / "run", bucket)
    assert copy.restore()
    resumed = train(spec, project / "run", resume=True)
    copy.update(is_last=True)
    assert resumed.record.segments[-1].start["resume_from"] == 2
    shutil.rmtree(resumed.folder)
    assert same_weights(whole.folder / "model", bucket / "model")
    resumed.folder = bucket
    resumed.verified()


def test_the_record_never_names_a_checkpoint_that_the_bucket_lacks(project, monkeypatch):
    copy = Copy(project / "run", project / "bucket")
    project.write("run/checkpoint-1/weights", "1")
    project.write("run/model.partial/weights", "")
    project.write("run/record.jsonl", "saved 1\nhalf a li")
    copy.update()
    assert files_below(project / "bucket") == ["checkpoint-1/weights", "record.jsonl"]

    (project / "run/checkpoint-1").rename(project / "run/checkpoint-2")
    project.write("run/record.jsonl", "saved 1\nsaved 2\n")
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(bucket_sync, "_copy", lambda source, _: source.with_name("vanished").read_bytes())
        copy.update()
    assert (project / "bucket/record.jsonl").read_text() == "saved 1\n"
    copy.update()
    assert files_below(project / "bucket") == ["checkpoint-1/weights", "checkpoint-2/weights", "record.jsonl"]
    copy.update()
    assert files_below(project / "bucket") == ["checkpoint-2/weights", "record.jsonl"]


def test_the_bundles_script_keeps_the_verdict_and_never_overwrites_another_run(project):
    target = {"target.launcher": "skypilot", "target.skypilot.bucket": "gs://runs"}
    script = [sys.executable, "-I", "-S", compiled(project.spec("sft", target)) / "bucket_sync.py"]
    job = ["bash", "-c", "mkdir -p run; echo step >>run/record.jsonl; exit 1"]

    def launch(bucket="bucket"):
        return finished(*script, "run", bucket, *job, cwd=project.folder)

    assert launch().code == 1
    shutil.rmtree(project / "run")
    assert launch().code == 1 and (project / "bucket/record.jsonl").read_text() == "step\nstep\n"
    project.write("run/record.jsonl", "another\n")
    refused = launch()
    assert refused.code == 2 and "different runs" in refused.err
    assert (project / "bucket/record.jsonl").read_text() == "step\nstep\n"
    (project / "unmounted").symlink_to("nowhere/at/all")
    refused = launch("unmounted")
    assert refused.code == 2 and "write access" in refused.err
