import json
import shutil
import subprocess
import sys

import pytest

from expspec.merge.adapter import merge
from expspec.record.events import FORMAT, Begin, InputsFound, Start
from expspec.record.writer import RecordWriter
from expspec.verify.audit.run import audit, audit_folder
from expspec.verify.audit.settings import logged_settings
from support.cli import SHARED, expspec, needs_shared
from support.record import rewrite, step
from support.runs import at_step, killed_at, train
from support.tensors import (
    grpo_entries,
    language_model,
    messages,
    sft_entries,
    statuses,
    trained,
    write_adapter,
    write_log,
    write_model,
)

BASE = language_model()
CODES = {"pass": {0}, "fail": {1}, "unverified": {3}, "flag": {0, 1}}


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", BASE, "BF16")


@pytest.fixture
def run(tmp_path):
    write_log(tmp_path / "run", sft_entries())
    return write_model(tmp_path / "run", trained(BASE))


def test_a_pass_needs_log_weights_and_base(run, base):
    result = expspec("audit", run, "--base", base)
    assert result.code == 0
    assert result.out.startswith("PASS  The run trained: 20 of 20 steps had signal, and the weights changed.")
    assert all(words in result.out for words in ("mean loss, ", "median gradient norm", "gradient was clipped"))
    assert expspec("audit", run).code == 3
    assert expspec("audit", run / "trainer_state.json", "--base", base).code == 3
    (run / "trainer_state.json").unlink()
    assert statuses(audit(run, base)) == {"log-readable": "unverified"}


def test_log_only_says_so_and_ignores_the_weights(run):
    (run / "model.safetensors").write_bytes(b"")
    result = expspec("audit", run, "--log-only", "--json")
    assert (result.code, result.json["log_only"], "weights" in result.json) == (0, True, False)
    assert result.json["summary"].startswith("Log only")


def test_changed_weights_without_signal_are_drift(run, base):
    write_log(run, grpo_entries(reward_std=0.0))
    assert statuses(audit(run, base)) == {"log-shows-signal": "fail", "change-comes-from-signal": "fail"}


def test_a_healthy_log_beside_unchanged_weights_fails(run, base):
    report = audit(write_model(run, BASE), base)
    assert statuses(report) == {"weights-changed": "fail"}
    assert "never reached the saved weights" in messages(report)
    assert report.updates.effective is None


def test_changed_weights_confirm_a_log_without_gradients(run, base):
    write_log(run, sft_entries(loss=2.0, grad_norm=...))
    assert audit(run, base).verdict == "pass"


def test_a_damaged_log_beside_good_weights_never_passes(run, base):
    (run / "trainer_state.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert statuses(audit(run, base)) == {"log-readable": "unverified"}
    assert expspec("audit", run / "trainer_state.json").code == 2


@pytest.mark.parametrize(
    ("weights", "log", "audited"),
    [
        ("", "checkpoint-20", ""),
        ("checkpoint-20", "checkpoint-20", ""),
        ("v0-2026/checkpoint-20", "v0-2026", ""),
        ("final", "checkpoint-20", "final"),
        ("model", "", ""),
        ("", "", "model.safetensors"),
    ],
)
def test_weights_and_log_are_found_where_trainers_leave_them(tmp_path, base, weights, log, audited):
    run = tmp_path / "run"
    early = run / ("v0-2026" if "v0" in log else "") / "checkpoint-3"
    write_log(write_model(early, BASE), sft_entries(3))
    write_model(run / weights, trained(BASE))
    write_log(run / log, sft_entries())
    report = audit(run / audited, base)
    assert (report.verdict, report.updates.steps) == ("pass", 20)


def test_a_checkpoint_is_judged_by_the_steps_before_it(tmp_path, base):
    write_log(tmp_path, sft_entries(learning_rate=lambda step: 0.0 if step <= 5 else 1e-4))
    report = audit(write_model(tmp_path / "checkpoint-5", trained(BASE)), base)
    assert "No effective update in 5 steps" in report.summary


def test_audit_cannot_start(tmp_path, run, base):
    (tmp_path / "empty").mkdir()
    for name in "ab":
        write_model(tmp_path / "many" / name / "checkpoint-1", BASE)
    adapter = write_adapter(tmp_path / "adapter")
    for arguments, words in (
        ((tmp_path / "typo",), "no file or folder"),
        ((tmp_path / "empty",), "neither weights nor a log"),
        ((tmp_path / "many",), "several runs: a and b"),
        ((run, "--adapter", adapter), "without its base"),
        ((run, "--adapter", base), "no LoRA adapter"),
        ((run, "--adapter", adapter, "--log-only"), "--log-only"),
    ):
        result = expspec("audit", *arguments)
        assert (result.code, words in result.err) == (2, True), result.text
    assert audit_folder(tmp_path / "empty", base).verdict == "unverified"


def test_audit_imports_nothing_that_it_does_not_need(run, base):
    heavy = "{'torch', 'pydantic', 'jinja2', 'huggingface_hub', 'yaml', 'rich'}"
    code = (
        f"import sys; from expspec.verify.audit import audit; audit(*sys.argv[1:]); print({heavy} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, run, base], text=True).strip() == "set()"


def test_logged_settings(tmp_path):
    write_log(tmp_path, grpo_entries(learning_rate=lambda step: 1e-5 / step), save_steps=10, epoch=2.0)
    assert logged_settings(write_adapter(tmp_path)) == {
        "method": "grpo",
        "train.steps": 20,
        "train.epochs": 2,
        "train.save_every": 10,
        "peak_learning_rate": 1e-5,
        "lora.rank": 4,
        "lora.alpha": 8,
    }
    write_log(tmp_path / "vague", sft_entries(learning_rate=...), epoch=0.63)
    assert logged_settings(tmp_path / "vague") == {"train.steps": 20}


LATE = (
    "def odd(completion_ids, trainer_state, **_): return [c[0] * (trainer_state.global_step > 1) for c in "
    "completion_ids]"
)


def test_a_recorded_run_brings_its_log_and_base_and_notices_edits(project):
    project.write("rewards.py", LATE)
    run = train(project.spec("grpo", {"train.save_every": 2, "train.max_grad_norm": 1e-6})).folder
    for path in (run, run / "model", run / "record.jsonl"):
        report = audit(path)
        assert (statuses(report), report.updates.applied, report.updates.effective) == ({}, 4, 2)
    assert audit(run / "checkpoint-2").summary.startswith("No effective update in 2 steps: every completion got")
    assert audit(run).details["statistics"]["clipping_rate"] == 0.5
    (run / "checkpoint-2/optimizer.pt").unlink()
    assert "files-unchanged" not in statuses(audit(run / "checkpoint-2"))
    shutil.copy(run / "model/model.safetensors", run / "checkpoint-2")
    assert statuses(audit(run / "checkpoint-2"))["files-unchanged"] == "fail"
    (run / "model/config.json").write_text((run / "model/config.json").read_text() + " ")
    assert statuses(audit(run)) == {"files-unchanged": "fail", "checkpoints-differ": "warn"}
    assert statuses(audit(run / "model"))["files-unchanged"] == "fail"
    shutil.rmtree(run / "model")
    assert audit(run).verdict == "fail"


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (at_step(3, "raise ValueError"), {"record-shows-end": "fail"}),
        (killed_at(3), {"record-shows-end": "unverified", "job-completes": "fail"}),
        (at_step(2, "os.kill(os.getpid(), signal.SIGTERM)"), {"record-shows-end": "unverified"}),
    ],
    ids=["crashed", "killed", "paused"],
)
def test_a_recorded_run_that_did_not_finish(project, before, expected):
    run = train(project.spec("sft", {"train.save_every": 2}), before=before).folder
    assert statuses(audit(run)) == expected | {"weights-changed": "unverified"}
    assert audit(run / "checkpoint-2").verdict == "pass"
    rewrite(run, lambda event: None if (event["event"], event.get("step")) == ("step", 2) else event)
    assert audit(run / "checkpoint-2").verdict == "unverified"


def test_a_base_that_changed_after_the_run_proves_nothing(project):
    run = train(project.spec("sft")).folder
    project.write("base/notes.txt", "added")
    assert statuses(audit(run)) == {"base-matches": "unverified"}
    assert statuses(audit(run, shutil.copytree(project / "base", project / "named")))["base-matches"] == "warn"


@pytest.mark.parametrize("saved_in", ["", "final", "checkpoint-4"])
def test_the_callbacks_record_goes_with_whatever_the_script_saved(tmp_path, base, saved_in):
    (run := tmp_path / "run").mkdir()
    writer = RecordWriter(run)
    opening = [Start(format=FORMAT), InputsFound(paths={"model": str(base)}), Begin(resumed_from=0, steps=4)]
    for event in (*opening, *map(step, range(1, 5))):
        writer.write(event)
    writer.close()
    weights = write_model(run / saved_in, trained(BASE))
    assert statuses(audit(run)) == statuses(audit(weights)) == {}


def test_a_recorded_run_merges_without_a_base_being_named(project, tmp_path):
    run = train(project.spec("sft", {"lora": {}})).folder
    assert merge(run, tmp_path / "merged").verdict == "pass"
    assert audit(tmp_path / "merged", adapter=run).verdict == "pass"
    config = run / "model/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 32}))
    assert statuses(merge(run, tmp_path / "again")) == {"files-unchanged": "fail"}


def assert_verdict(result, expected, name, known=()):
    assert result.code in CODES[expected], name
    if expected in ("pass", "flag"):
        assert bool((result.rules("warn") | result.rules("fail")) - set(known)) == (expected == "flag"), name


@needs_shared("runs")
def test_every_sample_run_gets_its_verdict():
    runs = SHARED / "runs"
    for case in json.loads((runs / "index.json").read_text()):
        result = expspec("audit", runs / case["run"], "--base", runs / case["base"], "--json")
        assert_verdict(result, case["expect"], case["run"])


@needs_shared("public")
def test_every_public_log_gets_its_verdict():
    for case in json.loads((SHARED / "public/index.json").read_text()):
        if "expect" in case:
            result = expspec("audit", SHARED / "public" / case["file"], "--log-only", "--json")
            has_dead_reward = "grpo_old_" in case["file"]  # these pass, with a format reward that never fired
            assert_verdict(result, case["expect"], case["file"], known=["reward-fires"] * has_dead_reward)
            assert ("reward-fires" in result.rules("warn")) == has_dead_reward
