"""Real runs in an environment, on one rank and on two."""

import json
import shutil

import pytest

from support.agents import STAIRS, agent_spec, episodes, tasks
from support.cli import SHARED, expspec, needs_shared
from support.fields import assert_every_field_is_noticed
from support.project import Project
from support.runs import killed_at, same_weights, train
from support.vision import VISION_MODEL

ENV = "grpo.environment"
JUDGE = """
def brief(completions, outcomes, environments, top, **kwargs):
    assert all(c[-1]["role"] == "assistant" and len(c) == 2 * o.turns - 1 for c, o in zip(completions, outcomes))
    assert [environment.top for environment in environments] == top
    return [-outcome.turns / 10 for outcome in outcomes]
"""
EVERYTHING = {
    "train.steps": 4,
    "train.save_every": 2,
    "target.micro_batch_size": 4,
    "data.eval": {"path": "held.jsonl"},
    "data.sampling": {"by": "kind"},
    "eval": {"every": 3, "temperature": 1},
    "grpo.rewards": [{"function": "judge.py:brief"}],
    "grpo.shaping": {"gamma": 0.9, "weight": 0.7, "credit": "step"},
    f"{ENV}.data": {"hints": {"path": "hints.jsonl"}},
    f"{ENV}.prompt_profile": "w7",
    f"{ENV}.weight": 0.3,
    f"{ENV}.pool": {"requested": 7, "min_valid": 6},
}


@pytest.fixture(scope="module")
def whole(shared_project):
    shared_project.rows("tasks.jsonl", [{"top": 0, "kind": "a", "number": 99}, *tasks()])
    shared_project.rows("held.jsonl", [{"top": top, "kind": "c"} for top in (1, 2, 4)])
    shared_project.rows("hints.jsonl", [{"hint": "w8"}])
    shared_project.write("judge.py", JUDGE)
    return train(agent_spec(shared_project, EVERYTHING))


def test_a_run_verifies_and_reports_its_pool(whole):
    result = whole.verified()
    assert result.json["updates"] == {"steps": 4, "applied": 4, "effective": 4}
    assert result.rules("warn") <= {"score-moves"}
    assert {"shaping-telescopes", "episodes-follow-contract", "environment-works"} <= result.rules("pass")
    counts = {"tasks_requested": 7, "tasks_valid": 6, "episodes": 32, "errors": 0}
    assert counts.items() <= result.json["environment"].items()
    assert whole.record.last("pool")["invalid"] == [{"row": 1, "error": "ValueError: no stairs (stairs.py:16)"}]


def test_every_field_is_noticed(whole):
    assert {f"{ENV}.history", f"{ENV}.data", "grpo.shaping.gamma"} <= assert_every_field_is_noticed(whole)


def test_a_killed_run_resumes_to_the_same_weights(whole, tmp_path):
    assert train(whole.spec, tmp_path / "run", before=killed_at(3)).codes == [-9]
    run = train(whole.spec, tmp_path / "run", resume=True)
    run.verified()
    assert same_weights(run.folder / "model", whole.folder / "model")
    assert episodes(run) == episodes(whole)


def test_held_out_play_leaves_training_as_it_was(whole, shared_project):
    assert [event["step"] for event in whole.record.events("evaluation")] == [0, 3, 4]
    without = {name: value for name, value in EVERYTHING.items() if name not in ("eval", "data.eval")}
    assert same_weights(
        train(agent_spec(shared_project, without, name="b.yaml")).folder / "model", whole.folder / "model"
    )


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda episode: episode["shaping"].__setitem__(0, 9.0), "shaping-telescopes"),
        (lambda episode: episode["shaping"].append(0.0), "shaping-telescopes"),
        (lambda episode: episode.update(paid=9.0), "shaping-telescopes"),
        (lambda episode: episode.update(shown=2), "episodes-follow-contract"),
        (lambda episode: episode.update(order="image-first"), "episodes-follow-contract"),
        (lambda episode: episode.update(seed=1), "episodes-follow-contract"),
    ],
)
def test_verify_holds_each_recorded_episode_to_the_contract(whole, tmp_path, change, rule):
    folder = shutil.copytree(whole.folder, tmp_path / "run")
    events = [json.loads(line) for line in (folder / "record.jsonl").read_text().splitlines()]
    change([event for event in events if event["event"] == "episodes"][-1]["episodes"][-1])
    (folder / "record.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    assert type(whole)(whole.spec, folder, [], "").verify().rules("fail") == {rule}


def test_errors_are_counted_and_their_episodes_left_out(project):
    changes = {"grpo.prompts_per_rollout": 6, "train.steps": 1, "grpo.shaping": {"emit": "end"}}
    flat = STAIRS.replace("0.25 + self.at / self.top", "0.25")
    project.write("stairs.py", flat)
    run = train(agent_spec(project, changes | {f"{ENV}.coordinates": 999}), env={"BREAK": "tall"})
    result = run.verified()
    assert result.rules("warn") == {"environment-works", "potential-varies", "episodes-follow-contract"}
    message = result.findings("warn", "environment-works")[0]["message"]
    assert message.startswith("8 of 24 episodes had an error, most often OSError: the emulator is gone (stairs.py:")
    assert run.record.steps[0].metrics["environment_errors"] == 8
    assert run.log.count("warning  environment-works: at step 1, OSError") == 1


def test_an_environment_that_dies_stops_the_run_after_patience(project):
    dies = 'from support.runs import at_step; exec(at_step(1, \'os.environ["BREAK"] = "always"\'))'
    run = train(agent_spec(project, {"train.steps": 9, "expect.patience": 2}), before=dies)
    assert [step.effective for step in run.record.steps] == [True, False, False]
    assert run.record.steps[-1].cause == "the environment raised an error in every episode"
    result = run.verify()
    assert result.code == 1
    assert result.json["summary"].startswith("The environment gave nothing but errors for 2 steps in a row: OSError")


def test_a_pool_under_its_floor_stops_the_job_before_its_first_step(project):
    project.rows("tasks.jsonl", [*tasks(), {"top": 0}])
    run = train(agent_spec(project, {f"{ENV}.pool.min_valid": 7}))
    assert run.record.steps == []
    assert run.verify().json["summary"].startswith("Only 6 of 7 tasks passed validation, and the run needs 7. Row 7")


def pictured(folder, changes, model=VISION_MODEL):
    """Tasks of one stair have no image, so that ranks differ in whether they run the vision tower."""
    project = Project.create(folder, model)
    project.write("system.txt", "Climb.")
    project.rows("held.jsonl", [{"top": top} for top in (1, 2, 3)])
    usual = {"prompt": {"path": "system.txt"}, "data.eval": {"path": "held.jsonl"}, "vision.max_pixels": 1024}
    usual |= {f"{ENV}.args.pictures": True, f"{ENV}.order": "image-first", f"{ENV}.coordinates": 999}
    usual |= {"target.devices_per_node": 2, "target.micro_batch_size": 2, "trl.shuffle_dataset": False}
    return agent_spec(project, usual | {"grpo.shaping": {"credit": "step"}} | changes)


@pytest.mark.parametrize(
    "strategy", ["ddp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fsdp2", "zero2", "zero3"))]
)
def test_two_ranks_with_images_and_episodes_of_unlike_length(tmp_path, strategy):
    if strategy.startswith("zero"):
        pytest.importorskip("deepspeed")
    run = train(pictured(tmp_path / "project", {"target.strategy": strategy, "grpo.kl_beta": 0.01}))
    assert run.verified().json["updates"] == {"steps": 2, "applied": 2, "effective": 2}
    first = run.record.events("episodes")[0]["episodes"]
    assert sum(episode["turns"] for episode in first[:4]) != sum(episode["turns"] for episode in first[4:])
    assert [episode.get("order") for episode in first] == [None] * 4 + ["image-first"] * 4


@pytest.mark.slow
def test_an_adapter_in_mixed_precision_with_recomputation(tmp_path):
    changes = {"lora": {"dropout": 0.1}, "train.precision": "bf16-mixed", "train.activation_checkpointing": True}
    run = train(pictured(tmp_path / "project", changes | {"grpo.kl_beta": 0.01, "train.batch_size": 4}))
    assert run.verified().json["updates"]["applied"] == 2


@pytest.mark.slow
@needs_shared("runs/base_qwen3vl")
def test_qwen3_vl_plays_and_trains(tmp_path):
    pytest.importorskip("torchvision")
    changes = {"vision.max_pixels": 96 * 96, "target.devices_per_node": 1}
    run = train(pictured(tmp_path / "project", changes, SHARED / "runs/base_qwen3vl"))
    assert run.verified().json["updates"]["effective"] == 2


@pytest.mark.slow
def test_expspec_eval_plays_a_checkpoint(whole):
    folder = shutil.copytree(whole.folder, whole.folder.with_name("evaluated"))
    result = expspec("eval", folder, "--step", 2)
    assert result.code == 0, result.text
    (added,) = folder.glob("*/step-2-eval-*.json")
    assert len(json.loads(added.read_text())["items"]) == 3


SCRIPTED = """
from trl import GRPOTrainer
import expspec.features.agents.runtime.rollout as play
_original = play.RolloutRunner.run
def _play(self, episodes, sample):
    "Actions that depend on an episode's place in the rollout alone, however the ranks share it."
    first = int(os.environ.get("RANK", 0)) * len(episodes)
    def scripted(prompts):
        running = [first + slot for slot, episode in enumerate(episodes) if episode.ending is None]
        return [[9 + (place + len(ids)) % 5, 1] for place, ids in zip([*running, 0], prompts.ids)], None
    _original(self, episodes, scripted)
play.RolloutRunner.run = _play
"""


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_two_ranks_take_the_gradient_of_one(project, strategy):
    changes = {"grpo.shaping": {"credit": "step"}, "train.steps": 1, "trl.shuffle_dataset": False}
    one = train(agent_spec(project, changes, name="one.yaml"), before=SCRIPTED)
    changes["target"] = {"device": "cpu", "devices_per_node": 2, "micro_batch_size": 1, "strategy": strategy}
    two = train(agent_spec(project, changes, name="two.yaml"), before=SCRIPTED)
    assert episodes(two) == episodes(one)
    assert two.record.steps[0].grad_norm == pytest.approx(one.record.steps[0].grad_norm, rel=1e-4)
    assert two.record.steps[0].signal == one.record.steps[0].signal > 0
