import json
import shutil
import subprocess

import pytest

from expspec import api
from expspec.core.hashing import sha256_file, sha256_path
from support.cli import expspec

STATEMENT, SUMS = "attestation.intoto.json", "SHA256SUMS"


@pytest.fixture
def run(runs, tmp_path):
    return runs.copy("adapter", tmp_path)


def checked(run, *flags):
    return expspec("attest", run, "--check", "--json", *flags)


def test_the_statement_covers_spec_inputs_and_weights(runs, run):
    assert expspec("attest", run).code == 0
    text = (run / STATEMENT).read_text()
    statement, spec = json.loads(text), api.load(runs.project / "adapter.yaml")
    subjects = {subject["name"]: subject["digest"]["sha256"] for subject in statement["subject"]}
    assert subjects["model/adapter_model.safetensors"] == sha256_file(run / "model/adapter_model.safetensors")
    inputs = {item["name"]: item["digest"]["sha256"] for item in statement["predicate"]["inputs"]}
    assert inputs == {"model": spec.spec.model.sha256, "data.train": sha256_file(runs.project / "pairs.jsonl")}
    assert statement["predicate"]["spec"]["digest"]["sha256"] == spec.digest
    assert "my project" not in text and str(run) not in text


def test_in_totos_own_library_and_sha256sum_accept_the_files(run):
    bindings = pytest.importorskip("in_toto_attestation.v1.statement", reason="in-toto-attestation is not installed")
    from google.protobuf import json_format

    expspec("attest", run)
    bindings.Statement.copy_from_pb(
        json_format.Parse((run / STATEMENT).read_text(), bindings.spb.Statement())
    ).validate()
    tool = ["sha256sum"] if shutil.which("sha256sum") else ["shasum", "-a", "256"]
    assert subprocess.run([*tool, "--check", "--strict", SUMS], cwd=run, capture_output=True).returncode == 0


def test_attesting_changes_nothing_that_verify_audit_or_a_pin_sees(run, tmp_path):
    pin = sha256_path(run / "model")
    assert expspec("attest", run).code == 0
    first = (run / STATEMENT).read_bytes()
    assert (expspec("attest", run).code, (run / STATEMENT).read_bytes(), sha256_path(run / "model")) == (0, first, pin)
    moved = run.rename(tmp_path / "moved")
    assert [expspec("verify", moved, moved).code, expspec("audit", moved).code, checked(moved).code] == [0, 0, 0]


@pytest.mark.parametrize("name", ["model/adapter_model.safetensors", "model/tokenizer.json", "record.jsonl", STATEMENT])
def test_a_changed_or_missing_file_fails_the_check(run, name):
    expspec("attest", run)
    with (run / name).open("ab") as file:
        file.write(b"\n")
    assert (checked(run).code, name.split("/")[-1] in checked(run).json["summary"]) == (1, True)
    (run / name).unlink()
    assert checked(run).code == (2 if name == STATEMENT else 1)


def test_added_weights_lost_sums_and_another_spec_fail_the_check(runs, run):
    expspec("attest", run)
    assert checked(run, "--spec", runs.project / "adapter.yaml").code == 0
    assert checked(run, "--spec", runs.project.spec("sft", name="another.yaml")).rules("fail") == {"attestation-holds"}
    (run / "model/model.safetensors").write_bytes(b"")
    assert "does not list" in checked(run).json["summary"]
    (run / "model/model.safetensors").unlink()
    (run / SUMS).unlink()
    assert checked(run).json["summary"] == "SHA256SUMS is missing."


def test_an_input_that_was_edited_since_is_named(runs, run, tmp_path):
    expspec("attest", run)
    spec = shutil.copy(runs.project / "adapter.yaml", tmp_path)
    (tmp_path / "pairs.jsonl").write_text((runs.project / "pairs.jsonl").read_text().replace("w1", "w2"))
    (warning,) = checked(run, "--spec", spec).findings("warn")
    assert warning["message"].endswith("is no longer the attested `data.train`.")


def test_a_failed_run_is_attested_as_failed_and_altered_weights_not_at_all(runs, tmp_path):
    run = runs.copy("no-op", tmp_path)
    assert (expspec("attest", run, "--json").json["attested"], checked(run).json["attested"]) == ("fail", "fail")
    assert json.loads((run / STATEMENT).read_text())["predicate"]["claim"]["updated"] is False
    before = (run / STATEMENT).read_bytes()
    shutil.copy(runs["improved"] / "model/model.safetensors", run / "model")
    assert (expspec("attest", run).code, (run / STATEMENT).read_bytes()) == (1, before)
    assert expspec("attest", runs["killed"]).code == 2


@pytest.mark.parametrize("name", [STATEMENT, SUMS])
def test_it_overwrites_no_file_of_another(run, name):
    (run / name).write_text("mine")
    assert expspec("attest", run).code == 2
    assert [path.read_text() for path in (run / STATEMENT, run / SUMS) if path.exists()] == ["mine"]


def test_a_credential_is_refused(run, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "tiny-sft")
    assert (expspec("attest", run).code, (run / STATEMENT).exists(), (run / SUMS).exists()) == (2, False, False)
