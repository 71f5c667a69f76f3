"""What format 1 stored must open whole in every later release. Nothing in fixtures/format-1 is ever written again."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from expspec import api
from expspec.report.catalogue import all_rules
from support import slurm
from support.cli import expspec
from support.launching import finished

STORED = Path(__file__).parent / "fixtures" / "format-1"
DIGESTS = json.loads((STORED / "digests.json").read_text())
EXPECTED = json.loads((STORED / "features/expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.mark.parametrize("name", DIGESTS)
def test_a_spec_keeps_its_digest(name):
    assert api.load(STORED / name).digest == DIGESTS[name]


def test_no_rule_id_is_lost():
    assert set((STORED / "rules.txt").read_text().split()) <= all_rules().keys()


@pytest.mark.parametrize("contract", ["spec.yaml", "bundle"])
def test_the_run_verifies(stored, contract):
    result = expspec("verify", stored / contract, stored / "run", "--base", stored / "base", "--json")
    assert (result.code, result.json["digest"]) == (0, DIGESTS["spec.yaml"])
    assert result.json["updates"] == {"steps": 3, "applied": 3, "effective": 3}
    assert (result.json["weights"]["changed_tensors"], round(result.json["weights"]["l2"], 3)) == (14, 0.675)
    assert [(scores["step"], scores["pooled"]["mean"]) for scores in result.json["evaluations"]] == [(0, 0.5), (3, 0.5)]


def test_every_reader_opens_the_run(stored):
    run, base = stored / "run", ("--base", stored / "base")
    for arguments in (
        ("diff", stored / "spec.yaml", run),
        ("diff", stored / "bundle", run),
        ("audit", run, *base),
        ("attest", run, "--check", *base),
        ("card", run, *base),
        ("report", run, "--out", stored / "report.html", *base),
        ("merge", run, "--out", stored / "merged", *base),
    ):
        result = expspec(*arguments)
        assert result.code == 0, (arguments, result.text)


def test_the_bundle_still_trains(stored):
    result = finished("bash", stored / "bundle/launch.sh", stored / "again", env={"EXPSPEC_PYTHON": sys.executable})
    assert result.code == 0, result.text


@pytest.mark.parametrize("name", EXPECTED)
def test_a_record_with_a_features_events_keeps_its_verdict_and_figures(stored, name):
    run, expected = stored / "features" / name, dict(EXPECTED[name])
    result = expspec("verify", run.with_suffix(".yaml"), run, "--json")
    assert result.code == expected.pop("exit")
    before = expected.pop("findings")
    now = dict.fromkeys(f"{finding['status']} {finding['rule']}" for finding in result.findings())
    assert [finding for finding in now if finding in before or not finding.startswith("pass")] == before
    assert {key: result.json[key] for key in expected} == expected
    assert expspec("audit", run, "--base", stored / "base").code == result.code
    assert expspec("report", run, "--out", stored / "report.html").code == 0


@pytest.mark.parametrize("by", ["its own bundle", "expspec run"])
def test_the_paused_run_resumes_to_the_weights_of_an_unbroken_one(stored, by):
    """Within rounding, since the fixture's weights come from another processor."""
    run = stored / "features/paused"
    commands = {
        "its own bundle": ["bash", run / "bundle/launch.sh", run],
        "expspec run": [sys.executable, "-m", "expspec", "run", run.with_suffix(".yaml"), "--run-dir", run],
    }
    result = finished(*commands[by], "--resume")
    assert result.code == 0, result.text
    resumed = load_file(run / "model/adapter_model.safetensors")
    unbroken = load_file(stored / "features/paused-final.safetensors")
    assert resumed.keys() == unbroken.keys()
    for name, weights in unbroken.items():
        np.testing.assert_allclose(resumed[name], weights, atol=1e-5)


def test_the_slurm_bundle_still_trains(stored):
    with slurm.cluster() as cluster:
        result = finished(*cluster.inside, "bash", stored / "features/slurm/launch.sh", stored / "again")
    assert result.code == 0, result.text
    assert "3 effective updates" in result.text
