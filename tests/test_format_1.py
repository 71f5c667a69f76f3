"""What format 1 stored must open whole in every later release. Nothing in fixtures/format-1 is ever written again."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from expspec import api
from expspec.report.catalogue import all_rules
from support.cli import expspec
from support.launching import finished

STORED = Path(__file__).parent / "fixtures" / "format-1"
DIGESTS = json.loads((STORED / "digests.json").read_text())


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
