"""The kernel packages of linear attention: who is told to install them, and who cannot train without them."""

import importlib.util

import pytest

from expspec import api
from expspec.plan.rules import linear_attention
from expspec.runtime import packages
from support.models import planned
from support.project import Project
from support.runs import train
from support.split_rows import config_of
from support.vision import MODELS

RULE = "linear-attention-kernels"
HYBRID = config_of("qwen3_5_text")
FLA = {"stack": {"flash-linear-attention": "0.6.0"}}


@pytest.fixture(autouse=True)
def _without_fla(monkeypatch):
    monkeypatch.setattr(linear_attention, "installed", dict.fromkeys)


@pytest.mark.parametrize(
    ("config", "changes", "status"),
    [
        (HYBRID, {}, "warn"),
        (HYBRID, FLA, "pass"),
        (HYBRID, {"sft.packing": True}, "pass"),
        (HYBRID, {"target.device": "cpu"}, None),
        (HYBRID, {"target.device": "cpu", "sft.packing": True}, "fail"),
        (HYBRID, {"target.device": "cpu", "trl.padding_free": True}, "fail"),
        (HYBRID, {"target.device": "cpu", "sft.packing": True, "trl.packing_strategy": "wrapped"}, None),
        (HYBRID | {"layer_types": ["full_attention"] * 3}, {}, None),
        (config_of("qwen3_vl"), {}, None),
    ],
)
def test_a_model_with_linear_attention_is_told_about_its_kernels(project, config, changes, status):
    result = planned(project, config, changes)
    assert [each for each in ("pass", "warn", "fail") if RULE in result.rules(each)] == ([status] if status else [])


def test_there_is_no_warning_where_the_bundle_takes_the_installed_kernels(project, monkeypatch):
    monkeypatch.setattr(linear_attention, "installed", lambda names: dict.fromkeys(names, "0.6.0"))
    assert RULE in planned(project, HYBRID).rules("pass")


@pytest.mark.parametrize(("changes", "installs"), [(FLA, True), ({"sft.packing": True}, True), ({}, False)])
def test_a_bundle_installs_the_kernels_if_it_is_asked_to_or_packs(project, changes, installs):
    if importlib.util.find_spec("fla"):
        pytest.skip("a bundle takes the installed version")
    planned(project, HYBRID, changes)
    api.compile(project / "spec.yaml", project / "bundle", offline=True)
    assert ("flash-linear-attention==0.6.0" in (project / "bundle/requirements.txt").read_text()) == installs


def test_a_job_that_packs_is_refused_without_causal_conv1d_before_it_loads_the_model(tmp_path, monkeypatch, capsys):
    if importlib.util.find_spec("causal_conv1d"):
        pytest.skip("causal-conv1d is installed")
    project, installed = Project.create(tmp_path / "project", MODELS / "hybrid"), packages.installed
    monkeypatch.setattr(packages, "installed", lambda names: installed(names) | FLA["stack"])
    run = train(project.spec("sft", {"target.device": "H100", "sft.packing": True}))
    assert run.codes != [0] and not (run.folder / "record.jsonl").exists()
    assert "pip install --no-build-isolation causal-conv1d" in "".join(capsys.readouterr())
