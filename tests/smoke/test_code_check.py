"""The checks that `run` makes of the user's code before a queue, and `verify` of a job that never started."""

import pytest

from expspec.bundle import code_check
from expspec.bundle.launchers.slurm import SlurmLauncher
from expspec.core.errors import ExpspecError
from expspec.runtime.portability import is_portable
from expspec.sources.inputs import resolve
from expspec.spec.loader import load
from support.agents import STAIRS, agent_spec
from support.cli import expspec
from support.forked import fork_jobs

SLURM = {"target.launcher": "slurm"}
REWARD = "\n\n\ndef odd(completions, **_): ...\n"


@pytest.fixture
def queue(project, monkeypatch):
    """Runs a spec. The result's summary is "Queued." if the job got as far as sbatch."""

    def submit(*_):
        raise ExpspecError("Queued.")

    monkeypatch.setattr(SlurmLauncher, "submit", submit)
    monkeypatch.setattr(SlurmLauncher, "active_job", lambda *_: None)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.chdir(project.folder)
    return lambda spec, *flags: expspec("run", spec, "--json", *flags)


def test_an_error_on_import_is_refused_at_its_line_unless_the_check_is_skipped(project, queue):
    project.write("rewards.py", f"import os\n\nLIMIT = os.environ.get('LIMIT', DEFUALT){REWARD}")
    spec = project.spec("grpo", SLURM)
    result = queue(spec)
    (finding,) = result.findings("fail")
    assert (result.code, finding["rule"], finding["file"], finding["line"]) == (1, "code-runs", "rewards.py", 3)
    assert "--no-code-check" in finding["fix"] and not (project / "runs").exists()
    assert queue(spec, "--no-code-check").json["summary"] == "Queued."


def test_signatures_that_only_an_import_shows_and_shaped_rows_are_checked(project, queue):
    source = (
        "import functools\n\n\n@functools.cache\ndef made(): ...\n\n\ndef needs(completions, answer, **_): ...\n\n\n"
    )
    source += "odd = functools.partial(needs)\n\n\nclass Judge:\n    def __init__(self, url): ...\n"
    project.write("rewards.py", source)
    project.write("prep.py", "def one(row):\n    return row['prompt'][0]['content'] == 'w1 w0'\n")
    rewards = [{"function": "rewards.py:odd"}, {"function": "rewards.py:Judge", "args": {"address": "x"}}]
    result = queue(
        project.spec("grpo", SLURM | {"grpo.rewards": rewards, "data.train.filter": {"function": "prep.py:one"}})
    )
    assert {(finding["rule"], finding["field"]) for finding in result.findings("fail")} == {
        ("reward-callable", "grpo.rewards.0"),
        ("reward-callable", "grpo.rewards.1"),
        ("enough-rows", "grpo.prompts_per_rollout"),
    }


def test_a_map_that_raises_on_a_row_is_refused_for_a_study_too(project, queue):
    project.write("prep.py", "def shape(row):\n    return {'text': row['question']}\n")
    for steps in (2, 3):
        changes = {"data.train.map": {"function": "prep.py:shape"}, "train.steps": steps}
        project.spec("sft", SLURM | changes, name=f"{steps}.yaml")
    study = project.write("study.yaml", "expspec: 1\nstudy: s\nvary: train.steps\narms: {a: 2.yaml, b: 3.yaml}\n")
    result = queue(study)
    (finding,) = result.findings("fail")
    assert (finding["file"], finding["line"], "KeyError" in finding["message"]) == ("pairs.jsonl", 1, True)
    assert not (project / "runs").exists()


def test_an_environment_is_tried_and_only_a_sure_error_refuses_it(project, queue):
    plain = STAIRS.replace("os.environ.get", "{}.get")
    project.write("stairs.py", plain)
    healthy = queue(agent_spec(project, SLURM))
    assert (healthy.json["summary"], "Left to the job" in healthy.err) == ("Queued.", False)
    project.write("stairs.py", plain.replace("return self.view(), {", "return self.view(), 0, {"))
    (finding,) = queue(agent_spec(project, SLURM)).findings("fail")
    assert (finding["rule"], "`reset` must return" in finding["message"]) == ("environment-works", True)


def test_a_login_node_without_the_jobs_packages_or_secrets_queues_it(project, queue):
    project.write("rewards.py", f"import only_in_the_image{REWARD}")
    project.write("judge.py", f"import os\n\nKEY = os.environ['JUDGE_KEY']{REWARD}")
    rewards = [{"function": "rewards.py:odd"}, {"function": "judge.py:odd"}]
    result = queue(project.spec("grpo", SLURM | {"grpo.rewards": rewards, "target.setup": ["source env/bin/activate"]}))
    assert result.json["summary"] == "Queued."
    assert (
        "Left to the job: Importing rewards.py raised ModuleNotFoundError" in result.err and "JUDGE_KEY" in result.err
    )


def test_code_that_hangs_is_left_to_the_job(project, queue, monkeypatch):
    monkeypatch.setattr(code_check, "SECONDS", 0.05)
    project.write("rewards.py", f"import time\n\ntime.sleep(600){REWARD}")
    result = queue(project.spec("grpo", SLURM))
    assert (result.json["summary"], "took more than" in result.err) == ("Queued.", True)


@pytest.mark.parametrize(
    ("source", "target", "error", "expected"),
    [
        ("import absent", {}, "ModuleNotFoundError: No module named 'absent'", True),
        ("import absent, os\nos.environ", {}, "ModuleNotFoundError: No module named 'absent'", True),
        ("import absent", {"image": "train.sif"}, "ModuleNotFoundError: No module named 'absent'", False),
        ("import absent", {"env": {"PYTHONPATH": "/opt"}}, "ModuleNotFoundError: No module named 'absent'", False),
        ("import yaml", {}, "ImportError: libcuda.so.1: cannot open shared object file", False),
        ("", {"image": "train.sif"}, "NameError: name 'fast' is not defined", True),
        ("try:\n    import fast\nexcept ImportError:\n    pass", {}, "NameError: name 'fast' is not defined", False),
        ("import re", {"image": "train.sif"}, "AttributeError: module 're' has no attribute 'compiel'", True),
        ("import yaml", {"image": "train.sif"}, "AttributeError: module 'yaml' has no attribute 'new'", False),
        ("import yaml", {"secrets": ["NO_SUCH_KEY"]}, "TypeError: no API key", False),
        ("import os\nos.getenv", {}, "KeyError: 'RANK'", False),
        ("", {}, "TypeError: 'NoneType' object is not subscriptable", False),
        ("", {}, "FileNotFoundError: [Errno 2] No such file or directory: '/scratch/a'", False),
        ("", {}, "ConnectionRefusedError: [Errno 111] Connection refused", False),
        ("", {}, "RuntimeError: needs a GPU", False),
    ],
)
def test_an_error_is_sure_only_if_no_difference_between_machines_explains_it(project, source, target, error, expected):
    project.write("rewards.py", source + REWARD)
    contract = load(project.spec("grpo", SLURM | {f"target.{key}": value for key, value in target.items()}))
    assert is_portable(error, contract, resolve(contract), "grpo.rewards.0") is expected


def test_verify_says_why_a_job_was_refused_at_its_start(project, monkeypatch):
    fork_jobs(monkeypatch)
    monkeypatch.chdir(project.folder)
    spec = project.spec("sft", {"target.secrets": ["NO_SUCH_KEY"]})
    assert [expspec("run", spec).code for _ in range(2)] == [2, 2]
    assert [folder.name for folder in (project / "runs").iterdir()] == ["tiny-sft"]
    result = expspec("verify", spec, "runs/tiny-sft", "--json")
    assert (result.code, "NO_SUCH_KEY" in result.json["summary"], "did not launch" in result.text) == (1, True, False)
    (project / "runs/tiny-sft/refusal.json").unlink()
    result = expspec("verify", spec, "runs/tiny-sft", "--json")
    assert (result.code, result.json["summary"].startswith("The job has not started training")) == (3, True)
