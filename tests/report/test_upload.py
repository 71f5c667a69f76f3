"""Uploading to the stand-in Hub, with the real client."""

import json

import pytest
import yaml

from support.cli import expspec
from support.hub import serving
from support.launching import EXPSPEC, finished
from support.runs import killed_at, train

PUSH = {"trl.push_to_hub": True, "trl.hub_model_id": "team/first", "lora": {}, "train.save_every": 2}


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "caches") as server:
        yield server


@pytest.mark.slow
def test_the_job_uploads_the_model_and_its_card_alone_and_privately(project, hub):
    result = finished(*EXPSPEC, "run", project.spec("sft", PUSH), "--run-dir", project / "run", "--json")
    assert (result.code, result.findings("warn")) == (0, []), result.text
    assert result.findings("pass", "model-uploaded")
    files, request = hub.uploads["team/first"], hub.created["team/first"]
    assert files.keys() == {"README.md", *(path.name for path in (project / "run/model").iterdir())}
    assert request.get("private") or request["visibility"] == "private"
    assert "The verdict of `expspec verify` is **pass**" in files["README.md"].decode()
    assert "not on the Hub" not in files["README.md"].decode()
    assert not [name for name, content in files.items() if str(project.folder).encode() in content]


def test_rollout_samples_are_not_uploaded(runs, hub, tmp_path):
    run = runs.copy("improved", tmp_path)
    assert (run / "rollouts.jsonl").is_file() and expspec("push", run, "--repo", "team/first").code == 0
    assert hub.uploads["team/first"].keys() == {"README.md", *(path.name for path in (run / "model").iterdir())}


def test_a_run_that_failed_is_not_uploaded(project, hub):
    run = train(project.spec("sft", PUSH | {"train.save_every": 1}), before=killed_at(2))
    assert (run.verify().code, expspec("push", run.folder).code, hub.requests) == (1, 1, [])


def test_a_public_repository_must_be_asked_for(project, hub):
    run = train(project.spec("sft", PUSH))
    hub.created["team/first"] = {"private": False}
    result = expspec("push", run.folder)
    assert (result.code, "exists and is public" in result.err, hub.uploads) == (2, True, {})
    (warning,) = run.verified().findings("warn", "model-uploaded")
    assert "exists and is public" in warning["message"]
    assert expspec("push", run.folder, "--public").code == 0
    assert json.loads(hub.uploads["team/first"]["adapter_config.json"])["base_model_name_or_path"] == "base"
    assert run.verified().findings("warn") == []


def test_an_offline_job_cannot_push(project):
    assert project.validate("sft", PUSH | {"target.offline": True}).rules("fail") == {"settings-agree"}
    assert project.validate("sft", PUSH | {"trl.hub_strategy": "every_save"}).rules("warn") == {"settings-agree"}
    assert project.validate("sft", PUSH).findings("warn") == []


def test_the_cards_metadata_has_the_forms_that_the_hub_takes(project):
    project.rows("held out (v2)/test.jsonl", [{"prompt": "w50 w51 w52", "completion": "w1"}])
    project.rows("pairs.jsonl", [{"prompt": f"w{n}", "completion": " w2"} for n in range(8)])
    run = train(project.spec("sft", {"data.eval": {"path": "held out (v2)", "split": "test"}}))
    card = expspec("card", run.folder, "--license", "Apache-2.0", "--language", "EN").out
    front = yaml.safe_load(card.split("---")[1])
    dataset = front["model-index"][0]["results"][0]["dataset"]
    assert (front["license"], front["language"]) == ("apache-2.0", ["en"])
    assert (dataset["type"], dataset["split"]) == ("held-out-v2", "test")
    for option in (["--language", "English"], ["--license", "Apache 2"]):
        assert expspec("card", run.folder, *option).code == 2
