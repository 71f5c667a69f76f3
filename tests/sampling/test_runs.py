"""Task sampling in real GRPO runs, and its rules."""

import json
import shutil
from collections import Counter

import pytest

from support.fields import assert_every_field_is_noticed
from support.project import prompts
from support.runs import killed_at, same_weights, train

# Only the tasks of the app `feed` have rewards that can differ. The reward notes the tasks that it is given.
REWARD = """
import json, os

def noting(completion_ids, number, app, trainer_state, **kwargs):
    with open(f"{os.environ['NOTES']}-{os.environ.get('RANK', 0)}", "a") as notes:
        print(json.dumps(number), file=notes)
    return [float(sum(ids) if name == "feed" else 0) for ids, name in zip(completion_ids, app)]
"""
APPS = [("social", "chat")] * 4 + [("social", "feed")] * 2 + [("tools", "feed")] * 2
TASKS = [row | {"number": n, "category": APPS[n][0], "app": APPS[n][1]} for n, row in enumerate(prompts(8))]
SAMPLING = {"by": ["category", "app"], "prior": {"social": 3, "tools": 1}}
SETTINGS = {
    "data.train.path": "tasks.jsonl",
    "data.sampling": SAMPLING | {"replay_probability": 0.9, "adaptive_replay": True, "ucb": True},
    "grpo": {"group_size": 2, "prompts_per_rollout": 3, "max_completion_tokens": 2},
    "grpo.rewards": [{"function": "noting.py:noting"}],
    "train.steps": 8,
    "train.save_every": 3,
}


def spec_in(project, changes=None, name="spec.yaml"):
    project.rows("tasks.jsonl", TASKS)
    project.write("noting.py", REWARD)
    return project.spec("grpo", SETTINGS | (changes or {}), name=name)


def noted_run(spec, folder=None, **options):
    folder = folder or spec.with_suffix("")
    return train(spec, folder, env={"NOTES": f"{folder}.notes"}, **options)


def noted(run):
    """Each rollout's tasks as the reward function saw them, the ranks one after another."""
    files = sorted(run.folder.parent.glob(f"{run.folder.name}.notes-*"))
    ranks = [map(json.loads, file.read_text().splitlines()) for file in files]
    return [[task for own in rollout for task in own] for rollout in zip(*ranks, strict=True)]


def doubled(run):
    return [[task for task in event["tasks"] for _ in range(2)] for event in run.record.events("draws")]


@pytest.fixture(scope="module")
def whole(shared_project):
    return noted_run(spec_in(shared_project))


def test_each_group_gets_the_one_task_that_the_record_names(whole):
    assert len(noted(whole)) == 8
    assert noted(whole) == doubled(whole)
    for event in whole.record.events("draws"):
        assert not any(
            signal and APPS[task][1] == "chat" for task, signal in zip(event["tasks"], event["signal"], strict=True)
        )
    assert {how for event in whole.record.events("draws") for how in event["how"]} == {"ucb", "replay"}
    report = whole.verified().json["sampling"]
    seen = Counter(APPS[task][0] for rollout in noted(whole) for task in rollout[::2])
    assert {name: entry["groups"] for name, entry in report["categories"].items()} == seen


def test_every_field_is_noticed(whole):
    assert_every_field_is_noticed(whole)


def test_a_resume_draws_the_same_tasks_and_reaches_the_same_weights(whole, tmp_path):
    noted_run(whole.spec, tmp_path / "run", before=killed_at(5))
    run = noted_run(whole.spec, tmp_path / "run", resume=True)
    assert "data-order-kept" in run.verified().rules("pass")
    assert noted(run) == noted(whole)[:5] + noted(whole)[3:]
    assert run.record.events("draws") == whole.record.events("draws")
    assert same_weights(run.folder / "model", whole.folder / "model")


def test_two_ranks_agree_on_a_group_that_they_share(project):
    """Three groups of two over two ranks: the second group has one completion on each."""
    run = noted_run(spec_in(project, {"target.devices_per_node": 2, "train.steps": 4}))
    run.verified()
    assert noted(run) == doubled(run)


@pytest.mark.slow
def test_verify_notices_ranks_that_draw_apart(project):
    apart = """
from expspec.features.task_sampling.sampler import TaskSampler
_made = TaskSampler.__init__
TaskSampler.__init__ = lambda self, settings, labels, seed: _made(self, settings, labels, int(os.environ["RANK"]))
"""
    run = noted_run(spec_in(project, {"target.devices_per_node": 2}), before=apart)
    assert "different tasks" in run.verify().findings("fail", "sampling-follows-contract")[0]["message"]


def test_verify_notices_a_sampler_that_ignores_the_prior(project):
    changes = {"data.sampling": {"by": "category", "prior": {"social": 1, "tools": 19}}, "train.steps": 5}
    ignoring = (
        "import expspec.features.task_sampling.sampler as s; s.target_shares = lambda *_: "
        "{'social': 0.75, 'tools': 0.25}"
    )
    run = noted_run(spec_in(project, changes | {"grpo.prompts_per_rollout": 8}), before=ignoring)
    (finding,) = run.verify().findings("fail")
    assert (finding["rule"], finding["field"]) == ("sampling-follows-contract", "data.sampling.prior")


@pytest.mark.parametrize(
    ("change", "code", "said"),
    [
        (lambda event: None, 3, "no draws for the rollout of step 1"),
        (lambda event: event | {"how": None}, 3, "no draws for the rollout of step 1"),  # a damaged line
        (lambda event: event | {"split": 1}, 1, "different tasks"),
        (lambda event: event | {"how": ["replay"] * 3}, 1, "replayed without having had signal"),
        (lambda event: event | {"how": ["fresh"] * 3}, 1, "drawn as `fresh`"),
        (lambda event: event | {"how": ["ucb"] * 3, "replay_chance": [0.9] * 3}, 1, "0 of 24 groups were replays"),
    ],
)
def test_verify_reads_the_draws_themselves(whole, tmp_path, change, code, said):
    folder = shutil.copytree(whole.folder, tmp_path / "run")
    events = map(json.loads, (folder / "record.jsonl").read_text().splitlines())
    changed = (change(event) if event["event"] == "draws" else event for event in events)
    (folder / "record.jsonl").write_text("".join(json.dumps(event) + "\n" for event in changed if event))
    result = type(whole)(whole.spec, folder, [0], "").verify()
    assert result.code == code
    assert said in result.findings(rule="sampling-follows-contract")[0]["message"]


@pytest.mark.parametrize(
    ("sampling", "rule", "said"),
    [
        ({"by": "category", "prior": {"socail": 1, "tools": 1}}, "prior-covers-categories", "Did you mean `social`?"),
        ({"by": "category", "prior": {"tools": 1}}, "prior-covers-categories", "no weight for social"),
        ({"by": "category", "prior": {"social": 0, "tools": 0}}, "prior-covers-categories", "has weight 0"),
        ({"by": ["category", "ap"]}, "prior-covers-categories", "Did you mean `app`?"),
        ({"prior": {"social": 1}}, "settings-agree", "without `by`"),
        ({"adaptive_replay": True}, "settings-agree", "without a `replay_probability`"),
        ({"ucb_exploration": 2}, "settings-agree", "without `ucb: true`"),
    ],
)
def test_settings_that_could_not_take_effect_are_refused(project, sampling, rule, said):
    project.rows("prompts.jsonl", TASKS)
    (finding,) = project.validate("grpo", {"data.sampling": sampling}).findings("fail")
    assert finding["rule"] == rule
    assert said in finding["message"] + finding["fix"]


def test_a_prior_may_name_numbers_and_leave_a_category_out(project):
    project.rows("prompts.jsonl", [row | {"level": row["number"] % 3} for row in TASKS])
    result = project.validate("grpo", {"data.sampling": {"by": "level", "prior": {0: 2, 1: 1, 2: 0, 3: 0}}})
    assert (result.code, len(result.findings("pass", "prior-covers-categories"))) == (0, 1)


def test_sft_is_sent_to_mixtures(project):
    (finding,) = project.validate("sft", {"data.sampling": {}}).findings("fail")
    assert "`weight`" in finding["fix"]
