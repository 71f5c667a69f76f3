"""Extending a run with `--resume` and more steps."""

import json
import shutil

import pytest

from expspec import api
from expspec.features.evaluation import command as evaluation
from expspec.plan.extension import first_other_rate
from support.cli import expspec
from support.forked import fork_jobs
from support.project import pairs
from support.record import rewrite
from support.runs import killed_at, same_weights, train

OPEN_ENDED = {"train.schedule": "constant", "train.save_every": 2}
CASES = {
    # An epoch is 4 steps, and the short run ends inside the second.
    "sft": (
        "sft",
        {"train.steps": 5, "train.warmup_steps": 2, "lora": {"dropout": 0.1}, "data.eval.path": "held.jsonl"},
        5,
    ),
    "epochs": (
        "sft",
        {
            "train.steps": ...,
            "train.epochs": 1,
            "train.schedule": "inverse_sqrt",
            "data.train.filter.function": "prep.py:some",
        },
        4,
    ),
    # A rollout is 2 steps, so the short run's last checkpoint lies inside one.
    "grpo": ("grpo", {"train.steps": 5, "train.batch_size": 8}, 4),
}


def run(spec, *flags):
    return expspec("run", spec, "--json", *flags)


def longer(folder, steps=9):
    return run(folder / "spec.yaml", "--resume", "--set", f"train.steps={steps}")


@pytest.fixture(scope="module")
def pairs_of_runs(shared_project):
    """For each case, a short run and the run of 9 steps."""
    shared_project.rows("held.jsonl", pairs(60)[56:])
    shared_project.write("prep.py", "def some(row):\n    return row['prompt'][0]['content'] != 'w3 w0'\n")
    runs = {}
    for case, (method, changes, _) in CASES.items():
        nine = {"train.steps": 9, "train.epochs": ...}
        specs = (
            shared_project.spec(method, OPEN_ENDED | changes | own, name=f"{case}-{len(own)}.yaml")
            for own in ({}, nine)
        )
        runs[case] = [train(spec).folder for spec in specs]
    return runs


@pytest.fixture
def short(pairs_of_runs, request):
    """Copies a short run to a folder beside it, from which its spec's paths lead to the same files."""

    def copy(case):
        folder = pairs_of_runs[case][0]
        return shutil.copytree(folder, folder.with_name(request.node.name))

    return copy


@pytest.mark.parametrize("case", CASES)
def test_an_extended_run_is_the_longer_run_and_says_that_it_was_extended(pairs_of_runs, short, monkeypatch, case):
    fork_jobs(monkeypatch)
    folder, (original, whole) = short(case), pairs_of_runs[case]
    assert expspec("attest", folder).code == 0
    result, unbroken = longer(folder), expspec("verify", whole, whole, "--json")
    assert (result.code, result.rules("warn")) == (0, unbroken.rules("warn")), result.text
    assert same_weights(folder / "model", whole / "model")
    assert [result.json[key] for key in ("digest", "updates")] == [unbroken.json[key] for key in ("digest", "updates")]

    before, steps = api.load(original / "spec.yaml").digest, 4 if case == "epochs" else 5
    assert f"planned with {steps} steps, and extended afterwards" in result.json["summary"]
    assert result.json["extensions"] == [
        {"from_steps": steps, "to_steps": 9, "resumed_from": CASES[case][2], "digest": before}
    ]
    assert "extensions" not in unbroken.json and "Extended" in expspec("verify", folder / "spec.yaml", folder).out
    assert same_weights(folder / f"finished-{steps}/model", original / "model")
    labels = [json.loads((folder / f"checkpoint-{step}/experiment.json").read_text()) for step in (2, 8)]
    assert [(label["digest"], label["step"]) for label in labels] == [(before, 2), (result.json["digest"], 8)]
    assert expspec("audit", folder).code == 0


def test_an_extension_that_is_killed_resumes_and_can_be_extended_again(pairs_of_runs, short, monkeypatch):
    folder = short("grpo")
    fork_jobs(monkeypatch, {folder.name: "os.kill(os.getpid(), 9)"})
    assert longer(folder, 7).rules("fail") == {"job-completes"}
    assert expspec("ls", folder, "--json").json["runs"][0]["state"] == "killed"
    fork_jobs(monkeypatch, {folder.name: killed_at(7)})
    assert run(folder / "spec.yaml", "--resume").json["segments"][-1] == {"resumed_from": 4, "steps": 3}
    fork_jobs(monkeypatch)
    result = longer(folder)
    assert [(own["from_steps"], own["to_steps"]) for own in result.json["extensions"]] == [(5, 7), (7, 9)]
    assert result.code == 0 and same_weights(folder / "model", pairs_of_runs["grpo"][1] / "model")

    rewrite(folder, lambda event: {key: value for key, value in event.items() if key != "extends"})
    assert "resume-is-faithful" in expspec("verify", folder, folder, "--json").rules("fail")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"train.save_every": 2}, ["linear schedule depends", "from step 2", "`schedule: constant`"]),
        (OPEN_ENDED | {"train.warmup_ratio": 0.5}, ["`train.warmup_ratio`", "`warmup_steps`"]),
        ({"train.schedule": "constant"}, ["saved no checkpoint", "`train.save_every`", "--set model.path="]),
    ],
)
def test_a_run_that_cannot_be_extended_is_left_alone_with_advice(project, changes, said):
    folder = train(project.spec("sft", changes)).folder
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    (failure,) = longer(folder).findings("fail")
    assert (failure["rule"], failure["file"]) == ("extension-equals-longer-run", "--set")
    assert all(words in f"{failure['message']} {failure['fix']}" for words in said), failure
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (["train.steps=3"], "not shorter"),
        (["train.steps=9", "seed=1"], "`seed` 0, and it is now 1"),
        (["train.steps=9", "target.micro_batch_size=2"], "micro-batch size"),
    ],
)
def test_nothing_else_may_change(pairs_of_runs, settings, said):
    result = run(pairs_of_runs["sft"][0] / "spec.yaml", "--resume", *(f"--set={own}" for own in settings))
    assert (result.code, result.rules("fail"), said in result.out) == (1, {"resume-is-faithful"}, True)


def test_eval_takes_overrides_of_the_runs_own_spec(pairs_of_runs, shared_project, monkeypatch):
    scored = []
    monkeypatch.setattr(evaluation, "start", lambda words: scored.append(api.load(words[1])) or 2)
    shared_project.rows("other.jsonl", pairs(60)[50:53])
    expspec("eval", pairs_of_runs["sft"][0], "--set", f"data.eval.path={shared_project / 'other.jsonl'}")
    assert [(own.spec.data.eval.rows, own.spec.train.steps) for own in scored] == [(3, 5)]


def test_the_best_step_is_the_longer_runs_unless_an_extra_score_counted(pairs_of_runs, shared_project, monkeypatch):
    fork_jobs(monkeypatch)
    changes = OPEN_ENDED | {"data.eval.path": "held.jsonl", "eval": {"every": 2, "export": "best"}}
    odd, even, whole = (
        train(shared_project.spec("sft", changes | {"train.steps": steps}, name=f"best-{steps}.yaml")).folder
        for steps in (1, 2, 6)
    )
    assert "would not evaluate that step" in longer(odd, 6).findings("fail")[0]["message"]
    assert longer(even, 6).code == 0 and same_weights(even / "model", whole / "model")


def test_deleted_checkpoints_are_named_as_the_cause(short):
    folder = short("epochs")
    for checkpoint in folder.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    assert "none of its checkpoints is left" in longer(folder).findings("fail")[0]["message"]


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        *((name, {}) for name in ("linear", "cosine", "polynomial", "constant_with_warmup", "inverse_sqrt")),
        ("warmup_stable_decay", {"num_decay_steps": 3}),
        ("warmup_stable_decay", {"num_decay_steps": 3, "num_stable_steps": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:Both num_training_steps")
def test_the_schedules_part_no_sooner_than_is_claimed(shared_project, schedule, options):
    import torch
    from transformers import get_scheduler

    def rates(steps):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-3)
        return [get_scheduler(schedule, optimizer, 2, steps, options).lr_lambdas[0](done) for done in range(11)]

    changes = {"train.schedule": schedule, "train.warmup_steps": 2, "trl": {"lr_scheduler_kwargs": options}}
    spec = api.load(shared_project.spec("sft", changes, name="schedule.yaml", pin=False)).spec
    real = next((step for step, (a, b) in enumerate(zip(rates(10), rates(20), strict=True), 1) if a != b), None)
    claimed = first_other_rate(spec, 10, 20, 11)
    assert claimed == real or (schedule == "warmup_stable_decay" and claimed == real - 1)
