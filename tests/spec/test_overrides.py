"""`--set PATH=VALUE`, on the command line and in the API."""

import json

import pytest

from expspec import api
from support.cli import expspec
from support.project import pairs

TWO = {"grpo.rewards": [{"function": "rewards.py:odd"}, {"function": "rewards.py:short", "weight": 3}]}


def flags(*settings):
    return [word for setting in settings for word in ("--set", setting)]


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (["train.learning_rate=2e-7", "seed=3"], {"train.learning_rate": 2e-7, "seed": 3}),
        (["train.steps=5", "train.steps=6"], {"train.steps": 6}),
        (["train.epochs=2"], {"train.steps": ..., "train.epochs": 2}),
        (["train={epochs: 2}"], {"train.steps": ..., "train.epochs": 2}),
        (["lora.targets=[q_proj, v_proj]"], {"lora.targets": ["q_proj", "v_proj"]}),
        (["lora={}"], {"lora": {}}),
        (["lora.rank=2", "lora=null"], {}),
        (["train.precision="], {"train.precision": ...}),
        (["grpo.rewards.1.weight=0.5"], {"grpo.rewards.1.weight": 0.5}),
        (["grpo.rewards.0.args.scale=2"], {"grpo.rewards.0.args": {"scale": 2}}),
        (["grpo.rewards.0.args.scale='a=2'"], {"grpo.rewards.0.args": {"scale": "a=2"}}),
        (["grpo.rewards.1.function=rewards.py:sparse"], {"grpo.rewards.1.function": "rewards.py:sparse"}),
        (
            ["grpo.rewards.2={function: rewards.py:sparse}"],
            {"grpo.rewards": [*TWO["grpo.rewards"], {"function": "rewards.py:sparse"}]},
        ),
        (["data.train.0.fraction=0.5"], {"data.train.fraction": 0.5}),
        (
            ["data.train.fraction=0.5", "data.train.path=pairs.jsonl"],
            {"data.train": {"path": "pairs.jsonl", "fraction": 0.5}},
        ),
        (["data.train.fraction=0.5", "data.train={path: pairs.jsonl}"], {"data.train": {"path": "pairs.jsonl"}}),
        (["data.train.1.path=pairs.jsonl"], {"data.train": [{"path": "prompts.jsonl"}, {"path": "pairs.jsonl"}]}),
        (["data.eval.path=pairs.jsonl"], {"data.eval.path": "pairs.jsonl"}),
        (["method=sft"], {"method": "sft", "grpo": ...}),
    ],
)
def test_a_flag_gives_the_spec_that_the_same_edit_gives(project, monkeypatch, settings, changes):
    monkeypatch.chdir(project.folder)
    spec, edited = project.spec("grpo", TWO), project.spec("grpo", TWO | changes, name="edited.yaml")
    before = spec.read_text()
    assert api.load(spec, overrides=settings).spec == api.load(edited).spec
    assert expspec("diff", edited, spec, *flags(*settings)).out == "No difference.\n"
    assert spec.read_text() == before


def test_an_error_points_at_the_flag(project):
    result = expspec("validate", project.spec("sft"), *flags("seed=1", "train.steps=many", "train.learning_rte=1"))
    assert result.code == 1
    assert (
        "--set:2:19  error  value-valid\n"
        "    2 | --set train.steps=many\n"
        "      |                   ^^^^\n"
        "`train.steps` must be a whole number, not `many`.\n"
    ) in result.out
    assert "--set:3:13  error  key-known" in result.out and "Did you mean `learning_rate`?" in result.out


@pytest.mark.parametrize(
    ("setting", "rule", "words"),
    [
        ("train.learning_rate=0", "learning-rate-above-zero", "is 0"),
        ("steps=3", "key-known", "It belongs at `train.steps`."),
        ("grpo.rewards.weight=2", "override-names-one-field", "an index from 0 to 1"),
        ("grpo.rewards.3.weight=2", "override-names-one-field", "list of 2 items"),
        ("extends=other.yaml", "override-names-one-field", "cannot be set"),
        ("lora.targets=[q_proj", "yaml-parses", "Not valid YAML"),
        ("seed.a=1", "value-valid", "whole number"),
        ("data.train.path=absent.jsonl", "source-available", "does not exist"),
        (f"data.train.sha256={'a' * 64}", "pin-holds", "the pin is aaaa"),
        ("target.env.HF_TOKEN=hf_" + "aB3dE5gH7" * 4, "no-secret-in-spec", "holds a credential"),
    ],
)
def test_each_kind_of_fault_is_located_in_the_flag(project, setting, rule, words):
    result = expspec("validate", project.spec("grpo", TWO), "--set", setting, "--json")
    (failure,) = result.findings("fail")
    assert (result.code, failure["rule"], failure["file"]) == (1, rule, "--set")
    assert words in f"{failure['message']} {failure['fix']}" and "aB3dE5gH7" not in result.text


@pytest.mark.parametrize("setting", ["train.steps", "=3", "train..steps=3", "name=\udcff"])
def test_a_flag_of_another_form_is_a_usage_error(project, setting):
    result = expspec("validate", project.spec("sft"), "--set", setting)
    assert (result.code, "--set" in result.err) == (2, True)


def test_a_path_starts_from_the_working_directory_and_is_pinned_in_the_bundle(project, monkeypatch):
    spec = project.spec("sft")
    monkeypatch.chdir(project.rows("elsewhere/few.jsonl", pairs(9)).parent)
    other = flags("data.train.path=few.jsonl")
    assert expspec("compile", spec, "--out", "bundle", *other).code == 0
    (source,) = json.loads((project / "elsewhere/bundle/plan.json").read_text())["spec"]["data"]["train"]
    assert (source["path"], source["rows"], len(source["sha256"])) == ("elsewhere/few.jsonl", 9, 64)
    assert expspec("diff", spec, "bundle").code == 1
    assert expspec("diff", spec, "bundle", *flags("data.train.path=../pairs.jsonl")).code == 0
    assert (expspec("prefetch", spec, *other).code, expspec("pin", spec, *other).code) == (0, 0)
    assert "few" not in spec.read_text() and api.load(spec).spec.data.train[0].rows == 32


def test_the_api_takes_values_and_a_loaded_spec_keeps_them(project):
    values = {"train.steps": 7, "name": "a: 🎉 #1", "lora.targets": ("q_proj",), "model.path": project / "base"}
    contract = api.load(project.spec("sft"), overrides=values)
    assert (contract.spec.name, contract.spec.lora.targets) == ("a: 🎉 #1", ("q_proj",))
    site = project.write("site.yaml", "devices_per_node: 2")
    assert api.validate(contract, target=site).details["steps"] == 7
    assert api.validate(contract, overrides={"train.steps": 9}).details["steps"] == 9
