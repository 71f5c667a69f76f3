import json
import shutil

import pytest
import torch

from expspec.features.dapo.runtime.dynamic_sampling import retry_rows
from support.fields import assert_every_field_is_noticed
from support.runs import Run, killed_at, same_weights, train
from support.teachers import CAPTURE, batches

# Only a prompt with an odd number has completions that differ in reward, and its own number is in every reward.
REWARD = """
import os, pathlib

def odd_prompts(prompts, completion_ids, log_extra, **kwargs):
    numbers = [int(prompt[0]["content"].split()[0][1:]) for prompt in prompts]
    with (pathlib.Path(os.environ["CALLS"]) / f"calls-{os.environ.get('RANK', 0)}").open("a") as file:
        file.write(f"{len(numbers)}\\n")
    log_extra("number", numbers)
    return [number + number % 2 * sum(ids) / 64 for number, ids in zip(numbers, completion_ids)]
"""
DAPO = {
    "grpo.rewards.0.function": "odd.py:odd_prompts",
    "grpo.group_size": 4,
    "grpo.prompts_per_rollout": 3,
    "grpo.max_completion_tokens": 24,
    "grpo.scale_rewards": "batch",
    "grpo.clip_high": 0.28,
    "grpo.overlong": {"buffer_tokens": 16, "weight": 0.3},
    "grpo.dynamic_sampling.max_retries": 5,
    "train.save_every": 2,
    "train.steps": 3,
}


def launch(project, ranks, name, **options):
    project.write("odd.py", REWARD)
    spec = project.spec("grpo", DAPO | {"target.devices_per_node": ranks}, name=f"dapo-{ranks}.yaml")
    return train(spec, project / name, env={"CALLS": project / name}, **options)


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def run(request, shared_project):
    return launch(shared_project, request.param, f"run-{request.param}", before=CAPTURE)


def test_advantages_are_of_the_kept_groups_with_the_penalty(run):
    passes, lengths = batches(run), []
    for step in range(3):
        rows = [
            (
                int(batch["prompt_ids"][i][1]) - 8,
                batch["completion_ids"][i][batch["completion_mask"][i].bool()],
                advantage,
            )
            for batch in passes[step * len(passes) // 3 : (step + 1) * len(passes) // 3]
            for i, advantage in enumerate(batch["advantages"])
        ]
        numbers = torch.tensor([number for number, *_ in rows])
        assert len(rows) == 12 and (numbers % 2).all()
        lengths += [len(ids) for _, ids, _ in rows]
        # 0 up to 24 − 16 = 8 tokens, then −1/16 for each further one
        rewards = torch.tensor([n + int(ids.sum()) / 64 - 0.3 * max(0, len(ids) - 8) / 16 for n, ids, _ in rows])
        advantages = torch.stack([advantage for *_, advantage in rows])
        for number in numbers.unique():
            own = numbers == number
            if own.sum() == 4:  # a retry may draw a prompt that the rollout has already
                expected = (rewards[own] - rewards[own].mean()) / (rewards.std() + 1e-4)
                torch.testing.assert_close(advantages[own], expected, atol=1e-4, rtol=0)
        assert int(passes[step * len(passes) // 3]["num_items_in_batch"]) == sum(lengths[-12:])
    assert min(lengths) <= 8 and max(lengths) == 24


def test_verify_counts_the_retries_that_the_reward_saw(run):
    figures = run.verified().json["dynamic_sampling"]
    assert figures["replaced"] > 0 and figures["unfilled"] == 0
    asked = sum(int(line) for file in run.folder.glob("calls-*") for line in file.read_text().split())
    assert asked == 12 * (3 + figures["retries"])
    assert [step.metrics["groups_with_signal"] for step in run.record.steps] == [3, 3, 3]


def test_every_field_is_noticed(run):
    assert {"grpo.overlong.weight", "grpo.dynamic_sampling.max_retries"} <= assert_every_field_is_noticed(run)


def test_a_resume_retries_with_the_same_prompts(run, shared_project):
    ranks = run.record.last("begin")["ranks"]
    launch(shared_project, ranks, f"resumed-{ranks}", before=killed_at(3))
    resumed = launch(shared_project, ranks, f"resumed-{ranks}", resume=True)
    resumed.verified()
    assert resumed.record.events("resampling") == run.record.events("resampling")
    assert run.record.last("resampling")["retries"] > 0
    assert same_weights(resumed.folder / "model", run.folder / "model")


@pytest.mark.parametrize("change", [{"retries": 6}, {"retries": 1, "kept": 2}])
def test_a_record_beyond_the_bound_or_short_of_it_fails(run, tmp_path, change):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    events = [json.loads(line) for line in (folder / "record.jsonl").read_text().splitlines()]
    changed = [event | change if event["event"] == "resampling" else event for event in events]
    (folder / "record.jsonl").write_text("".join(json.dumps(event) + "\n" for event in changed))
    assert Run(run.spec, folder, [], "").verify().rules("fail") == {"rollouts-filled"}


def test_retries_end_at_the_bound_and_a_dead_run_stops(project):
    changes = {"grpo.dynamic_sampling.max_retries": 2, "expect.patience": 2}
    changes["grpo.rewards"] = [{"function": "rewards.py:constant", "args": {"value": 0.35}}]
    run = train(project.spec("grpo", changes))
    assert [(event["retries"], event["kept"]) for event in run.record.events("resampling")] == [(2, 0), (2, 0)]
    result = run.verify()
    assert "every completion got the same reward" in result.json["summary"]
    assert result.findings("warn", "rollouts-filled")


def test_retry_rows_repeat_only_once_the_data_is_used_up():
    drawn = retry_rows(0, 1, 5, 12)
    assert sorted(drawn[:5]) == sorted(drawn[5:10]) == list(range(5)) and len(drawn) == 12
    assert drawn == retry_rows(0, 1, 5, 12) != retry_rows(0, 2, 5, 12)


def test_with_a_teacher_signal_is_counted_over_the_kept_groups(project):
    """The teacher is the base, so only rewards give signal. A retry's own groups include some without."""
    project.write("odd.py", REWARD)
    changes = DAPO | {"grpo.overlong": ..., "grpo.teachers": {"base": {"path": "base"}}, "train.steps": 3}
    run = train(project.spec("grpo", changes), env={"CALLS": project.folder})
    steps = {step.step: step for step in run.record.steps}
    refilled = [e["step"] for e in run.record.events("resampling") if e["retries"] and e["kept"] == e["groups"]]
    assert refilled and [steps[step].signal for step in refilled] == [steps[step].tokens for step in refilled]
