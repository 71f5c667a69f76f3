"""The spec.yaml in each run folder."""

import shutil

import pytest

from expspec import api
from expspec.runtime import prepare
from expspec.spec.study import is_study
from expspec.spec.writing import as_yaml, fields_from
from support.cli import ROOT, expspec
from support.forked import fork_jobs
from support.git import commit, git
from support.project import REWARDS, Project
from support.runs import same_weights

SHIPPED = [
    path for path in sorted((ROOT / "specs").rglob("*.yaml")) if "sites" not in path.parts and not is_study(path)
]


def prepared(spec, folder, *flags):
    """A run folder as a job leaves it just before it trains."""
    assert api.compile(spec, spec.parent / "bundle").verdict == "pass"
    assert prepare.main([str(spec.parent / "bundle"), str(folder), *flags]) == 0
    return folder / "spec.yaml"


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_spec_is_written_back_whole(path, tmp_path):
    contract, copy = api.load(path), tmp_path / "spec.yaml"
    copy.write_text(as_yaml(fields_from(contract, tmp_path, {})))
    again = api.load(copy)
    assert again.digest == contract.digest
    assert [change.field for change in api.diff(contract, again).changes if not change.field.startswith("serve")] == []
    if serve := contract.spec.serve:
        assert list(map(again.local, again.spec.serve.code)) == list(map(contract.local, serve.code))


def test_text_stays_text(project):
    texts = ["1e5", "007", "no", "True", "null", "", "a: b # c", "two\nlines", "🎉\u2028", "~", "<<"]
    args = {"texts": texts, "numbers": [2e-7, 3, True, None], **dict.fromkeys(filter(None, texts), 1)}
    fields = fields_from(api.load(project.spec("grpo")), project.folder, {})
    fields["grpo"]["rewards"][0]["args"] = args
    assert api.load(project.write("copy.yaml", as_yaml(fields))).spec.grpo.rewards[0].args == args


def test_it_gives_the_same_weights_after_the_code_and_prompt_were_edited(project, monkeypatch, tmp_path):
    project.write("src/lab/__init__.py", "")
    project.write("src/lab/parts/base.py", REWARDS)
    project.write("src/lab/parts/note.txt", "a note")
    project.write("src/lab/parts/own.py", "from lab.parts.base import odd\n")
    project.write("system.txt", "w1")
    reward = {"function": "src/lab/parts/own.py:odd", "files": ["note.txt"]}
    spec = project.spec("grpo", {"grpo.rewards": [reward], "prompt.path": "system.txt", "train.steps": 2})
    fork_jobs(monkeypatch)
    first = api.run(spec, run_dir=project / "runs/a", overrides={"seed": 5})
    for name in ("src/lab/parts/base.py", "src/lab/parts/note.txt", "system.txt", "spec.yaml"):
        project.write(name, "edited")
    moved = shutil.move(project.folder, tmp_path / "moved")
    monkeypatch.chdir(moved / "runs/a")
    second = api.run("spec.yaml", run_dir="../b")
    assert (first.verdict, second.verdict, second.digest) == ("pass", "pass", first.digest)
    assert same_weights(moved / "runs/a/model", moved / "runs/b/model")
    assert first.digest in (moved / "runs/b/spec.yaml").read_text()


@pytest.mark.parametrize("folder", ["project/runs/a", "scratch/a"])
def test_code_that_is_pinned_by_commit_is_read_from_that_commit(project, tmp_path, folder):
    git(project.folder, "init", "-q")
    commit(project)
    changes = {"code.git": "..", "model.path": "../base", "data.train.path": "../prompts.jsonl"}
    spec = project.spec("grpo", changes | {"grpo.rewards.0.function": "../rewards.py:odd"}, name="specs/spec.yaml")
    copy, digest = prepared(spec, tmp_path / folder), api.load(spec).digest
    project.write("rewards.py", "")
    commit(project)
    report = api.validate(copy, offline=True)
    assert (report.verdict, report.digest) == ("pass", digest)


def test_a_clone_beside_the_spec_keeps_the_digest_from_run_to_run(project):
    project.write("lab/rewards.py", REWARDS)
    git(project / "lab", "init", "-q")
    commit(Project(project / "lab"))
    spec = project.spec("grpo", {"code.git": "lab", "grpo.rewards.0.function": "lab/rewards.py:odd"})
    first = prepared(spec, project / "runs/a")
    second = api.validate(prepared(first, project / "b"))
    assert (second.verdict, second.digest) == ("pass", api.load(spec).digest)


def test_a_users_own_file_of_that_name_is_kept(project):
    copy = prepared(project.spec("sft"), project / "run")
    copy.write_text("mine")
    prepared(project / "spec.yaml", project / "run", "--resume")
    assert copy.read_text() == "mine"


def test_repin_moves_only_the_pins_of_code(project, monkeypatch):
    fork_jobs(monkeypatch)
    spec = project.spec("grpo", {"train.steps": 1})
    project.write("rewards.py", REWARDS + "# a remark\n")
    assert expspec("run", spec, "--run-dir", project / "run", "--repin", "--resume").code == 2
    assert expspec("run", spec, "--run-dir", project / "run").code == 1
    result = expspec("run", spec, "--run-dir", project / "run", "--repin", "--set", "seed=1")
    assert (result.code, "grpo.rewards.0.sha256" in result.err, "seed" in spec.read_text()) == (0, True, False)
    assert (project / "run/bundle/code/rewards.py").read_text().endswith("# a remark\n")
    project.write("prompts.jsonl", (project / "prompts.jsonl").read_text() * 2)
    (failure,) = expspec("run", spec, "--run-dir", project / "other", "--repin", "--json").findings("fail")
    assert failure["field"] == "data.train.sha256"


def test_repin_moves_a_commit_only_if_the_code_changed(project):
    git(project.folder, "init", "-q")
    first = commit(project)
    spec = project.spec("grpo", {"code.git": ".", "train.learning_rate": 0})  # so that no job starts

    def repinned():
        return expspec("run", spec, "--repin", "--json").rules("fail"), api.load(spec).spec.code.revision

    commit(project)
    assert repinned() == ({"learning-rate-above-zero"}, first)
    project.write("rewards.py", REWARDS + "# a remark\n")
    assert repinned() == ({"pin-holds"}, first)
    assert "--only code" in expspec("pin", spec, "--only", "grpo.rewards").out
    latest = commit(project)
    assert repinned() == ({"learning-rate-above-zero"}, latest)
