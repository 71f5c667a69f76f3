"""Checkpoints by time, in real training jobs. An interval of a microsecond is over at every step."""

import pytest

from expspec import api
from expspec.plan.allocation import checkpoint_minutes
from support.heldout import SCORERS, held_out_rows
from support.runs import at_step, killed_at, same_weights, train

ALWAYS = {"target.checkpoint_minutes": 1e-8}
SFT = {"train.steps": 6, "lora": {"dropout": 0.1}}


def saved(run):
    return [(event["step"], event.get("temporary", False)) for event in run.record.events("checkpoint")]


def on_disk(run):
    return sorted(int(folder.name.partition("-")[2]) for folder in run.folder.glob("checkpoint-*"))


@pytest.fixture(scope="module")
def plain(shared_project):
    return train(shared_project.spec("sft", SFT, name="plain.yaml"))


@pytest.mark.parametrize(
    ("changes", "minutes"),
    [
        ({}, 0),
        *(({"target.launcher": name}, 30) for name in ("slurm", "kubernetes", "skypilot")),
        ({"target.launcher": "slurm", "train.save_every": 2}, 0),
        ({"target.launcher": "slurm", "target.checkpoint_minutes": 0}, 0),
        ({"target.checkpoint_minutes": 5, "train.save_every": 2}, 5),
    ],
)
def test_a_scheduler_turns_them_on_and_no_digest_changes(shared_project, plain, changes, minutes):
    contract = api.load(shared_project.spec("sft", SFT | changes))
    assert (checkpoint_minutes(contract.spec), contract.digest) == (minutes, api.load(plain.spec).digest)


def test_a_killed_job_resumes_to_the_same_weights_and_leaves_no_checkpoint(shared_project, plain):
    spec = shared_project.spec("sft", SFT | ALWAYS, name="killed.yaml")
    run = train(spec, before=killed_at(4))
    assert on_disk(run) == [3]
    for step in (4, 900):  # as if the kill came during a save, and a folder of the user's
        (run.folder / f"checkpoint-{step}").mkdir()
    stop = at_step(5, "os.kill(os.getpid(), signal.SIGTERM)")
    run = train(shared_project.spec("sft", SFT, name="killed.yaml"), resume=True, before=stop, env={"SLURM_JOB_ID": 1})
    assert on_disk(run) == [5, 900]
    run = train(spec, resume=True, env={"SLURM_JOB_ID": 1})
    assert run.verified().findings("warn") == plain.verified().findings("warn") == []
    assert on_disk(run) == [900] and same_weights(run.folder / "model", plain.folder / "model")


@pytest.mark.parametrize(
    ("changes", "temporary", "left"),
    [
        ({"train.save_every": 3, "train.keep_checkpoints": 2}, [1, 2, 4, 5], [3, 6]),
        ({"train.keep_checkpoints": 2}, [], [4, 5]),
    ],
)
def test_the_checkpoints_that_the_spec_asks_for_are_kept(project, changes, temporary, left):
    run = train(project.spec("sft", SFT | ALWAYS | changes))
    assert run.verified().findings("warn") == []
    assert ([step for step, is_temporary in saved(run) if is_temporary], on_disk(run)) == (temporary, left)


def test_two_ranks_save_together_and_only_between_rollouts(project):
    """Only rank 0's clock says that a save is due."""
    changes = {"train.steps": 6, "train.batch_size": 8, "target.devices_per_node": 2}
    frozen = "import types, expspec.runtime.setup.timed_checkpoints as timed\n"
    frozen += "if os.environ['RANK'] == '1': timed.time = types.SimpleNamespace(monotonic=lambda: 0)\n"
    spec = project.spec("grpo", changes | ALWAYS)
    run = train(spec, before=frozen + killed_at(5))
    assert (saved(run), on_disk(run)) == ([(2, True), (4, True)], [4])
    train(spec, resume=True).verified()
    assert same_weights(run.folder / "model", train(project.spec("grpo", changes, name="plain.yaml")).folder / "model")


def test_the_best_step_outlives_them(project):
    project.rows("held.jsonl", held_out_rows(2))
    project.write("scorers.py", SCORERS)
    scorer = {"function": "scorers.py:scripted", "args": {"curve": [0.1, 0.2, 0.7, 0.5, 0.4, 0.3, 0.2]}}
    section = {"scorer": scorer, "every": 1, "max_completion_tokens": 1, "export": "best"}
    run = train(project.spec("sft", SFT | ALWAYS | {"data.eval.path": "held.jsonl", "eval": section}))
    run.verified()
    assert [event["step"] for event in run.record.events("evaluation")] == list(range(7))
    assert saved(run) == [(1, False), (2, False), (3, True), (4, True), (5, True)]
    assert on_disk(run) == [2] and same_weights(run.folder / "model", run.folder / "checkpoint-2")


def test_none_is_saved_on_a_disk_without_room_for_it(project):
    small = "import shutil, types\nshutil.disk_usage = lambda _: types.SimpleNamespace(total=10**9, free=1000)"
    run = train(project.spec("sft", SFT | ALWAYS), before=small)
    (warning,) = run.verified().findings("warn")
    assert saved(run) == [] and warning["message"].startswith("No checkpoint was saved by time at step 1")
