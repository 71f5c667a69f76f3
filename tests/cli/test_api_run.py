"""`expspec.api.run`, called as a library."""

import os
import signal
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from expspec import api
from expspec.bundle.launchers import LAUNCHERS
from expspec.spec.target import Target


def test_it_trains_and_verifies_from_another_thread(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(api.run, project.spec("sft")).result()
    assert report.verdict == "pass" and report.updates.effective == report.updates.steps > 0
    assert Path(report.details["run_dir"]).resolve() == project / "runs/tiny-sft"
    assert (project / "runs/tiny-sft/model/model.safetensors").is_file()


def test_a_job_that_cannot_start_raises_and_leaves_the_process_as_it_was(project):
    spec = project.spec("sft", {"target.secrets": "NOT_SET", "target.env": {"EXPSPEC_CACHE": str(project / "cache")}})
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), dict(os.environ)
    with pytest.raises(api.ExpspecError, match="NOT_SET"):
        api.run(spec, run_dir=project / "run")
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), dict(os.environ)) == before


def test_an_invalid_spec_is_a_failed_report_and_an_unusable_folder_raises(project):
    assert api.run(project.write("bad.yaml", "expspec: 1\n")).exit_code == 1
    assert api.run(project.spec("grpo", {"grpo.group_size": 1}), run_dir=project / "run").exit_code == 1
    with pytest.raises(api.ExpspecError):
        api.run(project.spec("sft"), run_dir=project.write("file", "") / "run")
    assert not (project / "run").exists()


def test_each_launcher_that_a_spec_can_name_is_implemented():
    assert tuple(LAUNCHERS) == typing.get_args(Target.model_fields["launcher"].annotation)
