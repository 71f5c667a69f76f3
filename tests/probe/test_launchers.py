"""Probes through the real launchers."""

import pytest
import yaml

from expspec.plan.plan import read_plan
from support import slurm
from support.cli import expspec
from support.launching import EXPSPEC, finished


@pytest.mark.parametrize("launcher", ["kubernetes", "skypilot"])
def test_a_target_that_cannot_be_started_here_gets_a_bundle_that_probes(project, monkeypatch, launcher):
    monkeypatch.chdir(project.folder)
    spec = project.spec("grpo", {"target": {"device": "cpu", "launcher": launcher, "image": "example.org/train:1"}})
    result = expspec("probe", spec, "--groups", 10, "--json")
    bundle = project / result.json["bundle"]
    plan = read_plan(bundle)
    assert (result.code, result.json["probe"], plan.purpose, plan.options) == (3, None, "probe", {"groups": 10})
    assert list(yaml.safe_load_all((bundle / f"{launcher}.yaml").read_text()))
    assert "runs/tiny-grpo" not in (bundle / f"{launcher}.yaml").read_text()


def test_the_other_pods_of_a_probe_do_not_wait_for_a_model(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    target = {"device": "cpu", "launcher": "kubernetes", "image": "example.org/train:1", "nodes": 2}
    bundle = expspec("probe", project.spec("grpo", {"target": target}), "--json").json["bundle"]
    assert "$run_dir/probed" in (project / bundle / "launch.sh").read_text()


@pytest.mark.slow
def test_a_probe_on_two_slurm_nodes(project):
    spec = project.spec("grpo", {"target.launcher": "slurm", "target.nodes": 2})
    with slurm.cluster() as cluster:
        result = finished(*cluster.inside, *EXPSPEC, "probe", spec, "--groups", 4, "--json", cwd=project.folder)
        assert result.code == 0, result.text
        folder = project / "runs/.probe/tiny-grpo"
        job = cluster.job((folder / "slurm.job").read_text().strip())
    assert (job["JobState"], job["ExitCode"], job["NodeList"]) == ("COMPLETED", "0:0", "n[1-2]")
    assert result.json["probe"]["groups_with_signal"] == 4
    assert "4 of 4 groups had signal" in (folder / "slurm.log").read_text()
    assert expspec("ls", project / "runs", "--json").json["runs"] == []
