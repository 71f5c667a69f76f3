"""The sample of rollouts that a GRPO run keeps."""

import itertools
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from expspec import api
from expspec.record import samples
from expspec.record.samples import ROLLOUTS, RolloutSample, SampleFile, as_text, choose_ends, read_samples
from support.agents import agent_spec
from support.runs import killed_at, same_weights, train
from support.vision import vision_project

SPYING = """
import json, os

def spy(prompts, completions, completion_ids, trainer_state, **kwargs):
    scores = [sum(ids) / 64 for ids in completion_ids]
    with open(os.environ["SEEN"], "a") as file:
        for prompt, completion, ids, score in zip(prompts, completions, completion_ids, scores):
            seen = [trainer_state.global_step + 1, prompt[0]["content"], completion[0]["content"], ids, score]
            print(json.dumps(seen), file=file, flush=True)
    return scores

def silent(completions, **kwargs):
    return [None] * len(completions)
"""
SPIED = {
    "grpo.rewards": [{"function": "spying.py:spy", "weight": 2}, {"function": "spying.py:silent"}],
    "grpo.prompts_per_rollout": 3,
    "logging.keep_rollouts": 3,
    "train.steps": 6,
    "train.save_every": 2,
}


def kept_steps(folder):
    return [sample.step for sample in read_samples(folder)]


def play(file, steps):
    for step in steps:
        if file.is_due(step) or step == steps[-1]:
            file.add(RolloutSample(step=step, size=0, completions=[]))


@given(st.integers(2, 12), st.integers(1, 3), st.integers(1, 300), st.floats(0, 1))
def test_the_file_is_bounded_evenly_spread_and_the_same_after_a_resume(tmp_path_factory, limit, every, count, share):
    whole, resumed = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("resumed")
    steps, done = range(1, count * every + 1, every), int(count * share)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda _: None)
        play(SampleFile(whole, limit, every), steps)
        play(SampleFile(resumed, limit, every), steps[:done])
        file = SampleFile(resumed, limit, every)
        file.resume(done * every)
        play(file, steps[done:])
    kept = kept_steps(whole)
    assert min(count, limit // 2) <= len(kept) <= limit and (kept[0], kept[-1]) == (1, steps[-1])
    assert len({after - before for before, after in itertools.pairwise(kept[:-1])}) <= 1
    assert (resumed / ROLLOUTS).read_text() == (whole / ROLLOUTS).read_text()


def test_the_ends_prefer_different_prompts_and_scored_completions():
    totals = [9, 8, 7, 6, 1, 2, 3, 4, math.nan]
    assert choose_ends(totals, "aabbccdde") == {0: "best", 2: "best", 6: "worst", 4: "worst"}
    assert choose_ends([0, 1], "aa") == {1: "best", 0: "worst"}
    assert len(choose_ends([math.nan] * 8, "aaaabbbb")) == 4


def test_a_long_text_loses_its_middle_and_no_part_of_a_credential_is_left():
    token = "hf_" + "aB3" * 12
    text = samples.stored_text(f"{'x' * 30} {token} {'y' * 10_000} hunter2hunter2 end", 100, ["hunter2hunter2"])
    assert len(text) < 140 and "characters left out" in text and text.endswith("[redacted] end")
    assert "hf_" not in text


def test_tool_calls_reasoning_and_images_become_text():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    conversation = [
        {"role": "assistant", "reasoning_content": "hm", "content": None, "tool_calls": [call]},
        {
            "role": "tool",
            "content": [{"type": "image", "image": object(), "text": None}, {"type": "text", "text": "2"}],
        },
    ]
    expected = '[assistant] [reasoning] hm\n[tool call] {"name": "add", "arguments": {"a": 1}}\n[tool] [image]\n2'
    assert (as_text(conversation), as_text("plain")) == (expected, "plain")


def test_damaged_lines_are_skipped(tmp_path):
    good = json.dumps({"step": 2, "size": 8, "completions": [], "later": 1})
    (tmp_path / ROLLOUTS).write_bytes(f'[]\n{good}\n{{"step": "x"}}\n'.encode() + b'\xff\n{"step": 3, "si')
    assert kept_steps(tmp_path) == [2]


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_sample_is_what_the_rewards_saw(project, ranks):
    """With 3 groups on 2 ranks, one group is split between them."""
    project.write("spying.py", SPYING)
    spec = project.spec("grpo", SPIED | {"target.devices_per_node": ranks})
    run = train(spec, env={"SEEN": project / "seen.jsonl"})
    seen = [json.loads(line) for line in (project / "seen.jsonl").read_text().splitlines()]
    assert kept_steps(run.folder) == [1, 5, 6], run.log
    for sample in read_samples(run.folder):
        own = [
            (prompt, text, len(ids), ids[-1] > 1, score)
            for step, prompt, text, ids, score in seen
            if step == sample.step
        ]
        assert (sample.size, [kept.end for kept in sample.completions]) == (24, ["best", "best", "worst", "worst"])
        for kept in sample.completions:
            assert (kept.prompt, kept.completion, kept.tokens, kept.truncated, kept.rewards["spy"]) in own
            assert (kept.reward, kept.rewards["silent"]) == (pytest.approx(2 * kept.rewards["spy"]), None)
        ends = [sample.completions[end].rewards["spy"] for end in (0, -1)]
        assert ends == [max(row[-1] for row in own), min(row[-1] for row in own)]


def test_a_resume_keeps_the_same_samples_and_turning_them_off_changes_nothing_else(project):
    project.write("spying.py", SPYING)
    env = {"SEEN": project / "seen.jsonl", "JUDGE_API_KEY": "k3Yk3Yk3Yk3Y"}
    project.rows("prompts.jsonl", [{"prompt": [{"role": "user", "content": f"w{n} k3Yk3Yk3Yk3Y"}]} for n in range(18)])
    spec = project.spec("grpo", SPIED)
    whole = train(spec, env=env)
    train(spec, project / "resumed", before=killed_at(5), env=env)
    assert kept_steps(project / "resumed") == [1, 5]
    resumed = train(spec, project / "resumed", resume=True, env=env)
    stored = (whole.folder / ROLLOUTS).read_text()
    assert (resumed.folder / ROLLOUTS).read_text() == stored and "[redacted]" in stored and "k3Y" not in stored
    off = train(project.spec("grpo", SPIED | {"logging.keep_rollouts": 0}, name="off.yaml"), env=env)
    assert not (off.folder / ROLLOUTS).exists() and same_weights(whole.folder / "model", off.folder / "model")
    assert api.load(off.spec).digest == api.load(spec).digest


def test_a_file_that_cannot_be_written_does_not_end_the_job(project):
    run = train(project.spec("grpo"), before=f"os.mkdir({str(project / 'spec-run' / ROLLOUTS)!r})")
    run.verified()
    assert run.log.count("Cannot write rollouts.jsonl") == 1


def test_an_episode_is_kept_with_its_goal_and_its_observations(project):
    run = train(agent_spec(project))
    kept = [completion for sample in read_samples(run.folder) for completion in sample.completions]
    assert len(kept) == 8 and {completion.prompt for completion in kept} == {"w0\nw0"}, run.log
    assert any("\n[user] w" in completion.completion for completion in kept)
    assert all(completion.rewards.keys() == {"environment"} for completion in kept)


def test_images_are_named_and_not_stored(tmp_path):
    run = train(vision_project(tmp_path / "project").spec("grpo", {"train.steps": 1, "grpo.group_size": 2}))
    (sample,) = read_samples(run.folder)
    assert {completion.prompt for completion in sample.completions} == {"[image]\n[image]\nColours?"}, run.log
