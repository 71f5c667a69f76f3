"""A bundle's bytes, its folder, and what the job makes of one that was moved or changed."""

import importlib.util
import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from expspec import api
from expspec.bundle.wheel import WHEEL
from expspec.core.hashing import files_below
from expspec.runtime import prepare
from support.cli import ROOT, expspec
from support.launching import compiled, finished, program
from support.record import read_record

LAUNCHERS = ("local", "slurm", "kubernetes", "skypilot")


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_below(folder)}


def start(bundle, run):
    return prepare.main([str(bundle), str(run)])


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_one_spec_gives_the_same_bytes_in_any_place_and_process(project, tmp_path, launcher):
    first = contents(compiled(project.spec("grpo", {"target.launcher": launcher, "target.nodes": 2})))
    other = shutil.copytree(project.folder, tmp_path / "else/where", ignore=shutil.ignore_patterns("bundle"))
    command = [sys.executable, "-m", "expspec", "compile", "where/spec.yaml", "--out", "where/bundle"]
    assert finished(*command, cwd=other.parent, env={"PYTHONHASHSEED": 1, "TZ": "Asia/Tokyo"}).code == 0
    assert contents(other / "bundle") == first
    for place in (tmp_path, ROOT, sys.prefix):
        assert not [name for name, content in first.items() if f"{place}/".encode() in content]


def test_check_names_what_is_out_of_date_and_writes_nothing(project):
    spec = project.spec()
    check = ("compile", spec, "--out", project / "bundle", "--check", "--json")
    assert expspec(*check).code == 1 and not (project / "bundle").exists()
    bundle = compiled(spec)
    assert expspec(*check).code == 0
    (bundle / "train.py").unlink()
    project.write("bundle/extra.txt", "")
    project.spec("grpo", {"seed": 1})
    before = contents(bundle)
    messages = {finding["message"] for finding in expspec(*check).findings("fail", "bundle-current")}
    assert {"train.py is missing.", "extra.txt is not part of the bundle.", "plan.json differs."} <= messages
    assert contents(bundle) == before


def test_compile_replaces_its_own_bundle_and_no_other_folder(project):
    compiled(project.spec("grpo", {"target.launcher": "slurm"}))
    spec = project.spec()
    assert "job.sbatch" not in contents(compiled(spec))
    project.write("bundle/notes.txt", "mine")
    before = contents(project.folder)
    for folder in (project / "bundle", project / "base", project.folder, spec):
        assert expspec("compile", spec, "--out", folder).code == 2
    assert contents(project.folder) == before


def _raise_the_rate(text):
    plan = json.loads(text)
    plan["trainer"]["learning_rate"] = 1
    return json.dumps(plan)


@pytest.mark.parametrize(
    ("name", "change", "rule"),
    [
        ("bundle/plan.json", _raise_the_rate, "bundle-intact"),
        ("bundle/train.py", lambda text: text + "#\n", "bundle-intact"),
        ("bundle/accelerate.yaml", lambda text: text + "#\n", "bundle-intact"),
        ("bundle/code/rewards.py", lambda text: text + "#\n", "pin-holds"),
        ("prompts.jsonl", lambda text: text.replace("w1", "w2"), "pin-holds"),
        ("base/config.json", lambda text: text + " ", "pin-holds"),
    ],
)
def test_a_change_after_the_compile_is_refused_at_the_start(project, capsys, name, change, rule):
    bundle = compiled(project.spec())
    project.write(name, change((project / name).read_text()))
    assert start(bundle, project / "run") == 1
    assert rule in capsys.readouterr().err
    assert not (project / "run").exists()


@pytest.mark.skipif(importlib.util.find_spec("flash_attn") is not None, reason="FlashAttention is installed")
def test_a_job_without_its_attention_kernel_does_not_start(project, capsys):
    changes = {"target": {"device": "H100", "attention": "flash_attention_2"}, "train.precision": "bf16-mixed"}
    bundle = compiled(project.spec("grpo", changes))
    assert start(bundle, project / "run") == 2
    assert "flash-attn" in capsys.readouterr().err and "flash-attn" in (bundle / "requirements.txt").read_text()


def test_a_site_may_edit_the_sbatch_file(project):
    bundle = compiled(project.spec("grpo", {"target.launcher": "slurm"}))
    project.write("bundle/job.sbatch", (bundle / "job.sbatch").read_text().replace("--requeue", "--no-requeue"))
    assert start(bundle, project / "run") == 0


def test_a_moved_bundle_finds_its_inputs_where_it_is_told_to(project, tmp_path, monkeypatch):
    moved = shutil.move(compiled(project.spec()), tmp_path / "moved")
    assert start(moved, tmp_path / "run") == 1
    monkeypatch.setenv("EXPSPEC_ROOT", str(project.folder))
    assert start(moved, tmp_path / "run") == 0
    assert read_record(tmp_path / "run").last("inputs")["paths"]["model"] == str(project / "base")
    monkeypatch.delenv("EXPSPEC_ROOT")
    assert start(tmp_path / "run/bundle", tmp_path / "from-the-copy") == 0


def test_a_second_launch_leaves_a_run_alone(project):
    bundle = compiled(project.spec())
    assert start(bundle, project / "run") == 0
    before = contents(project / "run")
    other = compiled(project.spec("grpo", {"seed": 1}))
    assert start(other, project / "run") == 2
    assert prepare.main([str(other), str(project / "run"), "--resume"]) == 1
    assert contents(project / "run") == before


def test_four_b200s_and_two_nodes_of_h100s_are_one_experiment(project):
    grpo = {"train.precision": "bf16-mixed", "grpo.prompts_per_rollout": 8}
    here = project.spec("grpo", grpo | {"target": {"device": "B200", "devices_per_node": 4}}, name="here.yaml")
    target = {"device": "H100", "nodes": 2, "devices_per_node": 8, "strategy": "fsdp2", "launcher": "slurm"}
    there = project.spec("grpo", grpo | {"target": target | {"vllm": {"mode": "server"}}}, name="there.yaml")
    plans = [json.loads((compiled(spec) / "plan.json").read_text()) for spec in (here, there)]
    assert plans[0]["digest"] == plans[1]["digest"]
    assert [(plan["batch"]["size"], plan["batch"]["replicas"]) for plan in plans] == [(64, 4), (64, 16)]
    changes = expspec("diff", here, there, "--json").json["changes"]
    assert changes and all(
        change["kind"] == "execution" and change["field"].startswith("target.") for change in changes
    )
    for site in sorted((ROOT / "specs/sites").glob("*.yaml")):
        report = api.compile(here, project / site.stem, target=site)
        assert (report.verdict, report.digest) == ("pass", plans[0]["digest"]), report.findings


def test_the_wheel_is_the_running_expspec(project, tmp_path):
    spec = project.spec()
    assert expspec("compile", spec, "--out", project / "bundle", "--wheel").code == 0
    assert expspec("compile", spec, "--out", project / "bundle", "--wheel", "--check").code == 0
    zipfile.ZipFile(project / "bundle" / WHEEL).extractall(tmp_path / "site")
    script = "import sys, expspec.api as api; print(api.__file__, api.compile(sys.argv[1], sys.argv[2]).verdict)"
    result = finished(sys.executable, "-c", script, spec, project / "again", env={"PYTHONPATH": tmp_path / "site"})
    assert result.out == f"{tmp_path}/site/expspec/api.py pass\n", result.err
    assert contents(project / "again") == contents(compiled(spec))


def test_install_never_asks_an_index_for_expspec(project, tmp_path):
    bundle = compiled(project.spec())
    assert not [line for line in (bundle / "requirements.txt").read_text().splitlines() if line.startswith("expspec")]
    python = {"EXPSPEC_PYTHON": program(tmp_path / "python", '[[ $3 != install ]] || echo "${@:4}"')}
    for arguments in ([], ["expspec"], ["expspec==0.1.0"]):
        result = finished("bash", bundle / "install.sh", *arguments, env=python, cwd=tmp_path)
        assert (result.code, result.out) == (2, "")
    (tmp_path / "expspec").mkdir()
    result = finished("bash", bundle / "install.sh", "expspec", env=python, cwd=tmp_path)
    assert f"-r {bundle}/requirements.txt {tmp_path}/expspec\n" in result.out


@pytest.mark.slow
def test_install_puts_the_wheel_into_a_fresh_environment(project, tmp_path):
    """It needs a package index. The training stack is left out, for its size."""
    bundle = compiled(project.spec(), wheel=True)
    project.write("bundle/requirements.txt", "")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    variables = {"EXPSPEC_PYTHON": tmp_path / "venv/bin/python", "PYTHONPATH": "", "PIP_NO_COMPILE": "0"}
    result = finished("bash", bundle / "install.sh", env=variables)
    assert result.code == 0, result.text
    assert finished(tmp_path / "venv/bin/expspec", "validate", project / "spec.yaml", env=variables).code == 0
