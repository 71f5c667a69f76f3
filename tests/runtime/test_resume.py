import shutil

import pytest

from support.cli import expspec
from support.runs import at_step, killed_at, same_weights, train

# One epoch is 4 steps in both.
SETTINGS = {
    "sft": {"train.steps": 10, "train.save_every": 2, "train.warmup_steps": 2, "lora": {"dropout": 0.1}},
    "grpo": {"train.steps": 10, "train.save_every": 2, "grpo.prompts_per_rollout": 4, "grpo.group_size": 4},
}


@pytest.fixture(scope="module")
def unbroken(shared_project):
    specs = {
        method: shared_project.spec(method, changes, name=f"{method}.yaml") for method, changes in SETTINGS.items()
    }
    return {method: train(spec) for method, spec in specs.items()}


@pytest.fixture(scope="module")
def killed(unbroken):
    return train(unbroken["sft"].spec, unbroken["sft"].folder.with_name("killed"), before=killed_at(7))


@pytest.fixture
def copy(killed, tmp_path):
    return shutil.copytree(killed.folder, tmp_path / "run")


@pytest.mark.parametrize("method", ["sft", "grpo"])
@pytest.mark.parametrize("step", [3, 5, 7], ids=["first epoch", "from an epoch's end", "second epoch"])
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(unbroken, tmp_path, method, step):
    whole = unbroken[method]
    run = train(whole.spec, tmp_path / "run", before=killed_at(step))
    assert run.codes == [-9]
    assert len(run.record.steps) == step
    assert "job-completes" in run.verify().rules("fail")

    run = train(whole.spec, tmp_path / "run", resume=True)
    result = run.verified()
    assert same_weights(run.folder / "model", whole.folder / "model")
    assert result.json["updates"] == whole.verified().json["updates"]
    assert result.json["segments"] == [
        {"resumed_from": 0, "steps": step},
        {"resumed_from": step - 1, "steps": 11 - step},
    ]
    assert {"data-order-kept", "schedule-followed", "checkpoints-on-interval"} <= result.rules("pass")


def test_verify_notices_a_resume_that_takes_the_first_epochs_order_again(unbroken, tmp_path):
    spec = unbroken["grpo"].spec
    train(spec, tmp_path / "run", before=killed_at(5))
    as_trl_does = "import expspec.runtime.data_order as order; order.skip_epochs = lambda *_: None"
    run = train(spec, tmp_path / "run", resume=True, before=as_trl_does)
    assert run.verify().rules("fail") == {"data-order-kept"}


def test_verify_notices_a_schedule_that_starts_again(killed, copy):
    forgetful = "import transformers; transformers.Trainer._load_optimizer_and_scheduler = lambda *_: None"
    events = (copy / "record.jsonl").read_text().splitlines(keepends=True)
    assert train(killed.spec, copy, resume=True, before=forgetful).verify().rules("fail") == {"resume-loads-checkpoint"}
    # With the record of an earlier release, which has no checksums, the job cannot notice.
    (copy / "record.jsonl").write_text("".join(line for line in events if '"event":"weights"' not in line))
    assert train(killed.spec, copy, resume=True, before=forgetful).verify().rules("fail") == {"schedule-followed"}


def test_a_run_killed_before_any_checkpoint_starts_again(unbroken, tmp_path):
    whole = unbroken["sft"]
    train(whole.spec, tmp_path / "run", before=killed_at(1))
    run = train(whole.spec, tmp_path / "run", resume=True)
    assert run.verified().json["updates"]["steps"] == 10
    assert same_weights(run.folder / "model", whole.folder / "model")


def test_a_run_killed_between_its_last_save_and_the_export_takes_no_further_step(unbroken, tmp_path):
    whole = unbroken["grpo"]
    dying = "import expspec.runtime.training as training; training._export = lambda *_: os.kill(os.getpid(), 9)"
    train(whole.spec, tmp_path / "run", before=dying)
    run = train(whole.spec, tmp_path / "run", resume=True)
    assert run.verified().json["segments"][-1] == {"resumed_from": 10, "steps": 0}
    assert same_weights(run.folder / "model", whole.folder / "model")


def test_a_torn_checkpoint_and_a_torn_line_lose_nothing_before_them(unbroken, killed, copy):
    weights = copy / "checkpoint-6" / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100])
    with (copy / "record.jsonl").open("a") as record:
        record.write('{"event":"step","step":8,"appl')
    run = train(killed.spec, copy, resume=True)
    result = run.verified()
    assert result.json["segments"][-1]["resumed_from"] == 4
    assert "checkpoint-6 is skipped" in result.findings("warn", "resume-is-faithful")[0]["message"]
    assert same_weights(copy / "model", unbroken["sft"].folder / "model")


def test_a_checkpoint_without_its_optimizer_state_is_refused(killed, copy):
    (copy / "checkpoint-6" / "optimizer.pt").unlink()
    before = (copy / "record.jsonl").read_bytes()
    result = expspec("run", killed.spec, "--run-dir", copy, "--resume", "--json")
    assert (result.code, result.rules("fail")) == (1, {"resume-is-faithful"})
    assert "lacks optimizer.pt" in result.out
    assert (copy / "record.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "field"),
    [({"train.learning_rate": 1e-3}, "train.learning_rate"), ({"target.micro_batch_size": 2}, "target")],
)
def test_a_changed_experiment_or_split_is_refused(shared_project, copy, change, field):
    spec = shared_project.spec("sft", SETTINGS["sft"] | change, name="changed.yaml")
    result = expspec("run", spec, "--run-dir", copy, "--resume", "--json")
    assert result.code == 1
    assert [finding["field"] for finding in result.findings("fail", "resume-is-faithful")] == [field]


def test_a_new_name_and_save_interval_may_resume(shared_project, unbroken, copy):
    spec = shared_project.spec("sft", SETTINGS["sft"] | {"name": "other", "train.save_every": 3}, name="renamed.yaml")
    run = train(spec, copy, resume=True)
    run.verified()
    assert [event["step"] for event in run.record.events("checkpoint")] == [2, 4, 6, 9, 10]
    assert same_weights(copy / "model", unbroken["sft"].folder / "model")


def test_resume_does_nothing_on_a_finished_run(unbroken):
    run = unbroken["sft"]
    before = {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")}
    result = expspec("run", run.spec, "--run-dir", run.folder, "--resume")
    assert result.code == 0
    assert "nothing to resume" in result.err
    assert {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")} == before


def test_sigterm_saves_at_the_end_of_the_rollout_and_exits_cleanly(project):
    spec = project.spec("grpo", {"train.steps": 6, "train.batch_size": 8})
    whole = train(spec, project / "whole")
    run = train(spec, before=at_step(3, "os.kill(os.getpid(), signal.SIGTERM)"))
    result = run.verify()
    assert (run.codes, result.code, result.rules("unverified")) == ([0], 3, {"job-completes"})
    assert [path.name for path in run.folder.glob("checkpoint-*")] == ["checkpoint-4"]
    train(spec, resume=True).verified()
    assert same_weights(run.folder / "model", whole.folder / "model")


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_an_adapter_resumes_in_its_own_precision(project, precision):
    changes = {"train.precision": precision, "train.save_every": 2, "lora": {"train_fully": ["norm"]}}
    spec = project.spec("sft", changes)
    train(spec, project / "killed", before=killed_at(3))
    resumed = train(spec, project / "killed", resume=True)
    resumed.verified()
    assert same_weights(resumed.folder / "model", train(spec).folder / "model")


def test_two_ranks_resume_too(project):
    spec = project.spec("grpo", SETTINGS["grpo"] | {"target.devices_per_node": 2, "train.steps": 8})
    whole = train(spec, project / "whole")
    train(spec, before=killed_at(7))
    run = train(spec, resume=True)
    run.verified()
    assert same_weights(run.folder / "model", whole.folder / "model")


def test_a_full_disk_loses_nothing_recorded_before(unbroken, tmp_path):
    """A limit on file size fails a write halfway, as a full disk does."""
    whole, folder = unbroken["sft"], tmp_path / "run"
    size = f"os.path.getsize({str(folder / 'record.jsonl')!r}) + 50"
    run = train(whole.spec, folder, before=at_step(3, f"import resource; resource.setrlimit(1, ({size},) * 2)"))
    assert run.codes == [1]
    assert ([step.step for step in run.record.steps], run.record.damaged) == ([1, 2, 3], [])
    train(whole.spec, folder, resume=True).verified()
    assert same_weights(folder / "model", whole.folder / "model")


def test_only_the_newest_checkpoints_are_kept(project):
    run = train(project.spec("sft", {"train.save_every": 1, "train.keep_checkpoints": 2}))
    assert "checkpoints-on-interval" in run.verified().rules("pass")
    assert sorted(path.name for path in run.folder.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]
