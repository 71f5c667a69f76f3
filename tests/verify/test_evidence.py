"""Missing or altered evidence never passes."""

import json
import shutil

import pytest

from support.cli import SHARED, expspec, needs_shared
from support.runs import train


@pytest.fixture(scope="module")
def healthy(shared_project):
    return train(shared_project.spec("sft", {"train.save_every": 2}))


@pytest.fixture
def folder(healthy, tmp_path):
    return shutil.copytree(healthy.folder, tmp_path / "run")


def rewrite(folder, change):
    """Pass each event of the record through `change`, which drops it by returning None."""
    path = folder / "record.jsonl"
    events = (change(json.loads(line)) for line in path.read_text().splitlines())
    path.write_text("".join(json.dumps(event) + "\n" for event in events if event))


def verdict(healthy, folder, *flags):
    return expspec("verify", healthy.spec, folder, "--json", *flags)


def test_a_copied_run_passes_with_the_documented_keys(healthy, folder):
    result = verdict(healthy, folder)
    assert (result.code, result.json["verdict"]) == (0, "pass")
    assert result.json["updates"] == {"steps": 4, "applied": 4, "effective": 4}
    keys = {"tensors", "elements", "changed_tensors", "changed_elements", "max_abs", "l2", "nonfinite"}
    assert set(result.json["weights"]) == keys
    assert {"rule", "status", "message", "field", "file", "line", "expected", "observed"} <= set(result.findings()[0])


def test_the_text_has_the_table_the_counts_and_the_weights(healthy):
    lines = [" ".join(line.split()) for line in expspec("verify", healthy.spec, healthy.folder).out.splitlines()]
    assert lines[0] == "PASS tiny-sft matched its contract, with 4 effective updates in 4 steps."
    assert "train.learning_rate 0.003 0.003 ok" in lines
    assert "Updates steps 4, applied 4, effective 4" in lines
    assert any(line.startswith("Weights 20 of 20 tensors") for line in lines)


@pytest.mark.parametrize(
    ("dropped", "code"),
    [("start", 3), ("begin", 3), ("step", 1), ("export", 1), ("checkpoint", 1), ("inputs", 3)],
)
def test_a_record_without_one_kind_of_event(healthy, folder, dropped, code):
    rewrite(folder, lambda event: event if event["event"] != dropped else None)
    assert verdict(healthy, folder).code in (code, 1)


def test_a_missing_step_or_observation_is_unverified(healthy, folder):
    rewrite(folder, lambda event: None if (event["event"], event.get("step")) == ("step", 3) else event)
    assert verdict(healthy, folder).rules("unverified") == {"record-whole"}
    rewrite(folder, lambda event: (event.get("observed", {}).pop("seed", None), event)[1])
    assert "seed" in verdict(healthy, folder).findings("unverified", "setting-took-effect")[0]["message"]


def test_a_damaged_line_is_named(healthy, folder):
    lines = (folder / "record.jsonl").read_text().splitlines(keepends=True)
    (folder / "record.jsonl").write_text("".join([*lines[:3], "\0\0garbage\n", *lines[3:]]))
    result = verdict(healthy, folder)
    assert (result.code, result.findings("unverified")[0]["line"]) == (3, 4)


@pytest.mark.parametrize("remove", ["record.jsonl", "model", "model/model.safetensors"])
def test_a_missing_file_never_passes(healthy, folder, remove):
    shutil.rmtree(folder / remove) if remove == "model" else (folder / remove).unlink()
    assert verdict(healthy, folder).code in (1, 3)


@pytest.mark.parametrize("source", ["checkpoint-2", "../base"])
def test_other_weights_in_place_of_the_export_fail(healthy, folder, source):
    shutil.copy(healthy.folder / source / "model.safetensors", folder / "model")
    assert verdict(healthy, folder).code == 1


def test_an_export_of_an_earlier_step_fails(healthy, folder):
    rewrite(folder, lambda event: event | {"step": 2} if event["event"] == "export" else event)
    assert verdict(healthy, folder).rules("fail") == {"job-completes"}


def test_without_the_true_base_the_weights_are_unverified(project, tiny_model):
    run = train(project.spec("sft"))
    shutil.copy(run.folder / "model/model.safetensors", project / "base")
    assert (run.verify().code, "pin-holds" in run.verify().rules("unverified")) == (3, True)
    shutil.rmtree(project / "base")
    assert run.verify().code == 3
    assert run.verify(None, "--base", tiny_model).code == 0


def test_inputs_that_cannot_be_read_exit_with_2(healthy, tmp_path):
    (tmp_path / "bad.yaml").write_text("expspec: 1\nname: [")
    assert expspec("verify", tmp_path / "bad.yaml", healthy.folder).code == 2
    missing = expspec("verify", healthy.spec, tmp_path / "absent", "--json")
    assert (missing.code, missing.rules("fail")) == (2, {"command-can-start"})


def test_an_empty_folder_is_unverified(healthy, tmp_path):
    assert verdict(healthy, tmp_path).code == 3


@needs_shared("runs")
@pytest.mark.parametrize(("name", "method", "code"), [("sft_full", "sft", 3), ("grpo_const_roundoff", "grpo", 1)])
def test_a_run_that_expspec_did_not_launch_gets_what_its_evidence_allows(project, name, method, code):
    base = {"model.path": str(SHARED / "runs/base"), "train.steps": 20}
    result = expspec("verify", project.spec(method, base), SHARED / "runs" / name, "--json")
    assert (result.code, "setting-took-effect" in result.rules("unverified")) == (code, True)
    assert result.json["weights"]["changed_elements"] > 0
    other = expspec("verify", project.spec(method, base | {"train.steps": 30}), SHARED / "runs" / name, "--json")
    assert "train.steps" in {finding["field"] for finding in other.findings("fail")}
