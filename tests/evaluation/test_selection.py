"""Early stopping, exporting the best step, and saving each epoch, in real training jobs."""

import json
import shutil

import pytest

from expspec import api
from expspec.features.evaluation.summaries import finals, held_out
from support.cli import expspec
from support.fields import assert_every_field_is_noticed
from support.heldout import SCORERS, held_out_rows
from support.runs import at_step, killed_at, same_weights, train

COMMON = {"train.steps": 10, "train.learning_rate": 0.02, "data.eval": {"path": "held.jsonl"}}
CURVE = [0.1, 0.2, 0.4, 0.7, 0.5, 0.7, 0.6, 0.9, 0.3, 0.3, 0.3]
"""The score at each step. With a patience of 3 the run stops at step 6, and never sees step 7."""
STOPS = {"early_stopping": {"patience": 3}}
BEST = {"export": "best"}
ENDS_AT_5 = """
from transformers import TrainerCallback


class Ends(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == 5
"""


def scripted(project, name, settings, changes=None, curve=CURVE, method="sft"):
    scorer = {"function": "scorers.py:scripted", "args": {"curve": curve}}
    section = {"scorer": scorer, "every": 1, "max_completion_tokens": 1} | settings
    return project.spec(method, COMMON | {"eval": section} | (changes or {}), name=f"{name}.yaml")


def checkpoints(run):
    return sorted(int(folder.name.partition("-")[2]) for folder in run.folder.glob("checkpoint-*"))


@pytest.fixture(scope="module")
def project(shared_project):
    shared_project.rows("held.jsonl", held_out_rows(4))
    shared_project.write("scorers.py", SCORERS)
    return shared_project


@pytest.fixture(scope="module")
def plain(project):
    """The same training without evaluation, with a checkpoint of every step."""
    return train(project.spec("sft", COMMON | {"data.eval": ..., "train.save_every": 1}, name="plain.yaml")).folder


@pytest.fixture(scope="module")
def both(project):
    return train(scripted(project, "both", STOPS | BEST, {"train.save_every": 2, "train.keep_checkpoints": 1}))


def test_a_run_that_stops_improving_ends_early_is_exported_and_passes(project, plain):
    run = train(scripted(project, "stops", STOPS))
    result = run.verified()
    assert (len(run.record.steps), checkpoints(run)) == (6, [])
    assert same_weights(run.folder / "model", plain / "checkpoint-6")
    assert result.json["export"].items() >= {"step": 6, "planned_steps": 10, "stopped_early": True}.items()
    assert "step 6 of 10: held-out `scripted` had not improved since step 3" in result.json["summary"]
    assert not any(summary["selected"] for summary in result.json["evaluations"])
    assert expspec("audit", run.folder).code == 0


def test_the_best_step_is_exported_and_outlives_keep_checkpoints(both, plain):
    assert (both.record.last("export")["step"], checkpoints(both)) == (3, [3, 6])
    assert same_weights(both.folder / "model", plain / "checkpoint-3")
    assert json.loads((both.folder / "model/trainer_state.json").read_text())["global_step"] == 3
    audited = expspec("audit", plain / "checkpoint-3", "--json").json["weights"]
    assert both.verified().json["weights"] == audited


def test_the_verdict_says_that_the_score_which_chose_the_export_is_optimistic(both):
    result = both.verified()
    assert "step 3, the best of 6" in result.json["summary"] and "optimistic" in result.json["summary"]
    assert [(own["step"], own["selected"]) for own in result.json["evaluations"] if own["exported"]] == [(3, True)]
    assert "optimistic" in finals(held_out(both.folder))[0].caveats[0]
    assert "optimistic" in expspec("card", both.folder).text


def test_thresholds_read_the_exported_step(project, both):
    saving = {"train.save_every": 2, "train.keep_checkpoints": 1}
    for demand, code in (({"min_score": 0.65}, 0), ({"min_score": 0.75}, 1), ({"min_updates": 4}, 1)):
        assert both.verify(scripted(project, "demand", STOPS | BEST, saving | {"expect": demand})).code == code


def test_the_fields_are_noticed_and_the_interval_joins_the_digest(project, both):
    assert {"eval.export", "eval.early_stopping.min_delta", "eval.every"} <= assert_every_field_is_noticed(both)
    assert len({api.load(scripted(project, "digest", {"every": every})).digest for every in (1, "epoch")}) == 1


@pytest.mark.parametrize(
    "fault",
    [
        killed_at(4),
        pytest.param(killed_at(6), marks=pytest.mark.slow),
        at_step(3, "os.kill(os.getpid(), signal.SIGTERM)"),
        at_step(6, "os.kill(os.getpid(), signal.SIGTERM)"),
        "import expspec.runtime.training as training\ntraining._export = lambda *_: os._exit(9)",
    ],
    ids=["after the best", "before the stop", "paused at the best", "paused at the stop", "before the export"],
)
def test_a_resumed_run_stops_and_exports_as_an_unbroken_one(both, tmp_path, fault):
    assert not train(both.spec, tmp_path / "run", before=fault).record.finished
    run = train(both.spec, tmp_path / "run", resume=True)
    assert run.verified().json["export"] == both.verified().json["export"]
    assert same_weights(run.folder / "model", both.folder / "model")
    assert checkpoints(run) == [3, 6]


def test_a_resume_without_the_best_checkpoint_fails_before_it_trains(both, tmp_path):
    train(both.spec, tmp_path / "run", before=killed_at(5))
    shutil.rmtree(tmp_path / "run/checkpoint-3")
    run = train(both.spec, tmp_path / "run", resume=True)
    assert "checkpoint-3 has the best held-out score" in run.verify().findings("fail")[0]["message"]
    assert len(run.record.steps) == 4


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ('"event":"export","step":3', '"event":"export","step":6', "best-checkpoint-exported"),
        ('"event":"checkpoint","step":3', '"event":"checkpoint","step":1', "best-checkpoint-exported"),
        ('"mean":0.5,', '"mean":0.8,', "job-completes"),
    ],
)
def test_verify_replays_the_decisions(both, tmp_path, old, new, rule):
    record = shutil.copytree(both.folder, tmp_path / "run") / "record.jsonl"
    assert old in record.read_text()
    record.write_text(record.read_text().replace(old, new))
    assert rule in expspec("verify", both.spec, record.parent, "--json").rules("fail")


def test_an_extended_run_keeps_its_best_step_until_a_later_one_beats_it(project):
    folder, exported = project / "longer-run", []
    for steps in (4, 6, 8):
        changes = {"train.steps": steps, "train.schedule": "constant", "train.save_every": 2}
        run = train(scripted(project, "longer", BEST, changes), folder, resume=steps > 4)
        exported.append(run.verified().json["export"]["step"])
    assert (exported, checkpoints(run)) == ([3, 3, 7], [2, 4, 6, 7, 8])
    assert same_weights(folder / "finished-6/model", folder / "finished-4/model")


def test_a_run_that_stopped_early_is_not_extended(both):
    result = expspec("run", both.spec, "--run-dir", both.folder, "--resume", "--set", "train.steps=20")
    assert result.code != 0 and "early stopping ended it at step 6" in result.text


def test_a_run_that_a_callback_ends_is_scored_there_and_exports_its_best_step(project):
    project.write("ends.py", ENDS_AT_5)
    run = train(scripted(project, "ended", BEST | {"every": 3}, {"callbacks": [{"function": "ends.py:Ends"}]}))
    result = run.verified()
    assert [own["step"] for own in result.json["evaluations"]] == [0, 3, 5]
    assert (result.json["export"]["step"], result.json["export"]["stopped_early"]) == (3, False)


def test_small_gains_count_for_the_best_step_but_not_against_the_patience(project):
    settings = BEST | {"early_stopping": {"patience": 2, "min_delta": 0.1}, "lower_is_better": True}
    run = train(scripted(project, "delta", settings, curve=[1, 0.9, 0.7, 0.66, 0.62, 0.1]))
    result = run.verified()
    assert (result.json["export"]["step"], result.json["export"]["last_step"]) == (4, 4)
    assert not result.findings("warn", "best-checkpoint-exported")


def test_a_step_that_is_still_the_starting_model_is_never_the_best(project):
    run = train(scripted(project, "warm", BEST, {"train.warmup_steps": 1, "train.steps": 3}, curve=[1, 1, 0.5, 0.2]))
    result = run.verified()
    assert (result.json["export"]["step"], checkpoints(run)) == (2, [2])
    assert "No step scored better" in result.findings("warn", "best-checkpoint-exported")[0]["message"]


@pytest.mark.parametrize(
    ("method", "changes"),
    [("grpo", {"lora": {}}), pytest.param("sft", {"target.devices_per_node": 2}, marks=pytest.mark.slow)],
)
def test_an_adapter_and_two_ranks_export_the_best_checkpoint(project, method, changes):
    run = train(scripted(project, f"other-{method}", STOPS | BEST, changes, method=method))
    assert (run.verified().json["export"]["last_step"], checkpoints(run)) == (6, [3])
    assert same_weights(run.folder / "model", run.folder / "checkpoint-3")


def test_an_overfitting_run_exports_its_lowest_held_out_loss(project, warm):
    section = {"every": "epoch", "export": "best", "early_stopping": {"patience": 2}}
    changes = COMMON | {"train.steps": ..., "train.epochs": 20, "train.save_every": "epoch", "eval": section}
    run = train(project.spec("sft", changes, name="overfits.yaml"))
    result = run.verified()
    losses = {own["step"]: own["pooled"]["mean"] for own in result.json["evaluations"] if own["step"]}
    best, last = min(losses, key=losses.get), max(losses)
    assert (result.json["export"]["step"], last) == (best, best + 8) and last < 80
    assert checkpoints(run) == list(losses) == list(range(4, last + 1, 4))
    assert result.findings("pass", "checkpoints-on-interval")
    (again,) = expspec("eval", run.folder, "--json").json["evaluations"]
    assert (again["step"], again["repeats"]) == (best, pytest.approx([losses[best]] * 2))


def test_saving_each_epoch_also_saves_a_last_part_of_one_and_changes_no_weight(project, plain):
    run = train(project.spec("sft", COMMON | {"train.save_every": "Epoch"}, name="epochs.yaml"))
    run.verified()
    assert checkpoints(run) == [4, 8, 10]
    assert same_weights(run.folder / "model", plain / "model")


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"eval": BEST}, "fail", "needs evaluations before the last step"),
        ({"eval": STOPS, "data.eval": ...}, "fail", "needs held-out rows"),
        ({"eval": STOPS | {"every": 3}}, "warn", "cannot stop early"),
        ({"eval": BEST | {"every": "epoch"}, "train.steps": 4}, "warn", "always the best"),
        ({"eval": STOPS | BEST | {"every": 2}}, None, None),
    ],
)
def test_validate_says_when_scores_cannot_select(project, changes, status, words):
    findings = project.validate("sft", COMMON | changes).findings(rule="scores-can-select")
    assert [(finding["status"], words in finding["message"]) for finding in findings] == [(status, True)] * bool(status)


@pytest.mark.parametrize("value", [0, "epochs", 1.5, True])
def test_a_wrong_interval_gets_one_error(project, value):
    result = expspec("validate", project.spec("sft", {"train.save_every": value}, pin=False), "--json")
    (finding,) = result.findings("fail")
    assert finding["field"] == "train.save_every" and "must be `epoch` or a whole number" in finding["message"]
