"""Study files: loading, pinning, validating and compiling them."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from expspec.plan.plan import read_plan
from expspec.spec.study import load_study
from support.cli import expspec
from support.project import pairs
from support.slurm import cluster

HEAD = "expspec: 1\nstudy: my study\nbase: ../spec.yaml\n"
CORPORA = """vary: data.train
seeds: [0, 1]
arms:
  all:  # as the base has it
  few:
    data.train: {path: few.jsonl}
"""


@pytest.fixture
def study(project):
    """Writes a study into a folder of its own, over an SFT spec."""
    project.spec("sft")
    project.rows("studies/few.jsonl", pairs(16))
    return lambda text: project.write("studies/study.yaml", HEAD + text)


def test_a_study_is_pinned_in_place_and_compiles_to_a_bundle_for_each_arm_and_seed(project, study):
    path, out = study(CORPORA), project / "out"
    base = (project / "spec.yaml").read_text()
    assert [f["line"] for f in expspec("validate", path, "--json").findings("fail")] == [9]
    assert expspec("pin", path).code == 0
    assert "rows: 16" in path.read_text() and "# as the base has it" in path.read_text()
    assert (project / "spec.yaml").read_text() == base

    result = expspec("compile", path, "--out", out, "--json")
    assert result.code == 0, result.text
    names = ["all-s0", "all-s1", "few-s0", "few-s1"]
    assert sorted(os.listdir(out)) == sorted([*names, "array.sbatch", "launch.sh", "study.json"])
    specs = [read_plan(out / name).spec for name in names]
    assert [(spec.seed, spec.data.train[0].rows) for spec in specs] == [(0, 32), (1, 32), (0, 16), (1, 16)]
    assert specs[3].name == "my study-few-s1"
    assert "#SBATCH --array=0-3" in (out / "array.sbatch").read_text()
    assert expspec("compile", path, "--out", out, "--check").code == 0

    path.write_text(path.read_text().replace("[0, 1]", "[0]"))
    assert expspec("compile", path, "--out", out, "--check").code == 1
    project.write("out/notes.txt", "mine")
    assert expspec("compile", path, "--out", out).code == 0
    assert sorted(p.name for p in out.iterdir() if p.is_dir()) == ["all-s0", "few-s0"]
    assert (out / "notes.txt").read_text() == "mine"


def test_compile_overwrites_nothing_that_it_did_not_write(project, study):
    mine = project.write("out/launch.sh", "mine")
    path = study("vary: train.steps\ngrid: {train.steps: [2, 3]}")
    assert expspec("compile", path, "--out", mine.parent).code == 2
    assert (os.listdir(mine.parent), mine.read_text()) == (["launch.sh"], "mine")


def test_a_grid_crosses_its_fields_and_the_arms(study):
    text = "vary: [lora, train.learning_rate]\narms: {full: {}, small: {lora: {rank: 2}}}\n"
    cells = load_study(study(text + "grid: {train.learning_rate: [1e-3, 2e-7]}")).cells
    assert [cell.name for cell in cells][1:3] == ["full_learning_rate-2e-7", "small_learning_rate-1e-3"]
    values = [(cell.contract.spec.lora is None, cell.contract.spec.train.learning_rate) for cell in cells]
    assert values == [(True, 1e-3), (True, 2e-7), (False, 1e-3), (False, 2e-7)]


def test_a_number_in_a_field_changes_one_item_of_a_list(project, study):
    project.spec("grpo", {"grpo.rewards": [{"function": "rewards.py:odd"}, {"function": "rewards.py:short"}]})
    path = study("vary: grpo.rewards.1.weight\ngrid: {grpo.rewards.1.weight: [0, 2]}")
    rewards = [cell.contract.spec.grpo.rewards for cell in load_study(path).cells]
    assert [[(r.symbol, r.weight) for r in own] for own in rewards] == [[("odd", 1), ("short", w)] for w in (0, 2)]
    assert expspec("validate", path).code == 0


def test_an_arm_that_differs_elsewhere_is_refused_unless_the_confound_is_declared(project, study):
    project.spec("sft", {"train.learning_rate": 1e-3, "sft.max_tokens": 64, "train.save_every": 2}, name="other.yaml")
    text = "vary: train.learning_rate\narms:\n  a: ../spec.yaml\n  b: ../other.yaml\n"
    (finding,) = expspec("compile", study(text), "--out", project / "out", "--json").findings("fail")
    assert (finding["rule"], finding["field"], finding["line"]) == ("arms-unconfounded", "sft.max_tokens", 7)
    assert not (project / "out").exists()
    result = expspec("validate", study(text + "known_confounds: sft.max_tokens"), "--json")
    assert (result.code, result.rules("warn")) == (0, {"arms-unconfounded"})


@pytest.mark.parametrize(
    ("text", "rule", "words"),
    [
        ("vary: train.lerning_rate\ngrid: {train.steps: [1, 2]}", "study-well-formed", "`train.learning_rate`?"),
        ("vary: data.train.path\ngrid: {train.steps: [1, 2]}", "study-well-formed", "whole source, `data.train`"),
        ("vary: train\narms: {a: {}}", "study-well-formed", "fewer than two arms"),
        ("vary: train\ngrid: {train.steps: 3}", "study-well-formed", "needs a list"),
        ("vary: train\ngrid: {train.steps: [3, 3]}", "study-well-formed", "Two runs would be named"),
        ("vary: train\ngrid: {train.steps: [2, 3]}\nseeds: [1, 1]", "study-well-formed", "listed twice"),
        (f"vary: train\ngrid: {{train.steps: {list(range(1, 1002))}}}", "study-well-formed", "1,001 runs"),
        ("vary: train\narms: {a: {}, b: nowhere.yaml}", "study-well-formed", "no spec at"),
        ("vary: data\narms: {a: {}, b: {data.train.path: few.jsonl}}", "study-well-formed", "cannot be set alone"),
        ("vary: train\narms: {a: {}, b: {train.stepz: 3}}", "key-known", "steps"),
        ("vary: train\narms: {a: {}, b: {train.steps: 4}}", "arms-differ", "b has the same train and seed as a"),
        ("vary: train\ngrid: {train.learning_rate: [0, 1e-3]}", "learning-rate-above-zero", "is 0"),
        ("vary: train\ngrid: {train.steps: [2, 3]}\nseed: 3", "key-known", "seeds"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_fault_is_shown_at_its_line_of_the_study(study, text, rule, words):
    result = expspec("validate", study(text), "--json")
    finding = result.findings("fail")[0]
    assert (result.code, finding["rule"], os.path.basename(finding["file"])) == (1, rule, "study.yaml")
    assert words in f"{finding['message']} {finding['fix']}"


@pytest.fixture
def compiled(project, study):
    """A study whose runs only note how they were started. The second one fails."""
    out = project / "a b$(c)"
    arms = "vary: train.steps\narms: {'x; $(touch hit)': {train.steps: 2}, y: {train.steps: 3}, z: {}}"
    assert expspec("compile", study(arms), "--out", out).code == 0
    for index, run in enumerate(json.loads((out / "study.json").read_text())["runs"]):
        (out / run["name"] / "launch.sh").write_text(f'echo {run["name"]} "$@"; exit {index % 2}')
    return out


def test_the_scripts_start_each_run_in_a_folder_of_its_own(compiled):
    done = subprocess.run(["bash", compiled / "launch.sh", "my runs"], capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{name} my runs/{name} --resume" for name in ("x-touch-hit", "y", "z")]
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "These runs did not pass: y")
    task = os.environ | {"SLURM_ARRAY_TASK_ID": "2"}
    done = subprocess.run(["bash", compiled / "array.sbatch", "my runs"], capture_output=True, text=True, env=task)
    assert (done.returncode, done.stdout) == (0, "z my runs/z --resume\n")


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_the_scripts_pass_shellcheck(compiled):
    done = subprocess.run(["shellcheck", "launch.sh", "array.sbatch"], cwd=compiled, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_runs_that_need_another_allocation_get_another_array(project, study):
    site = project.write("site.yaml", "launcher: slurm\nslurm: {partition: long}")
    path = study("vary: train.steps\nseeds: [0, 1]\narms: {a: {}, b: {train.steps: 2, target.devices_per_node: 2}}")
    assert expspec("compile", path, "--out", project / "out", "--target", site).code == 0
    for name, cores in (("array.sbatch", 1), ("array-2.sbatch", 2)):
        script = (project / "out" / name).read_text()
        assert all(part in script for part in ("--partition=long", f"per-task={cores}", "--array=0-1", "/job.sbatch"))


@pytest.mark.slow
def test_a_real_slurm_array_trains_and_verifies_every_run(project, study):
    site = project.write("site.yaml", "launcher: slurm")
    out, runs = project / "my bundles", project / "my runs"
    path = study("vary: train.steps\ngrid: {train.steps: [1, 2]}")
    assert expspec("compile", path, "--out", out, "--target", site).code == 0
    with cluster() as slurm:
        submit = ["env", f"EXPSPEC_PYTHON={sys.executable}", "sbatch", "--wait", "-o", f"{project.folder}/%a.log"]
        done = subprocess.run([*slurm.inside, *submit, out / "array.sbatch", runs], capture_output=True, timeout=900)
    assert done.returncode == 0, [log.read_text() for log in project.folder.glob("*.log")]
    result = expspec("compare", path, runs, "--json")
    assert (result.code, len(result.findings("pass", "runs-verified"))) == (0, 2)
