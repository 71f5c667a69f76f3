"""The health rules in real runs: the job, the callback, `verify` and `audit`, under `expect`."""

import re
from statistics import fmean

import pytest

from support.cli import expspec
from support.project import REWARDS
from support.record import read_record
from support.runs import in_ranks, killed_at, train
from support.tensors import grpo_entries, write_log

MORE_REWARDS = """
def never(completions, **kwargs):
    return [0.0] * len(completions)

def noise(completions, log_metric, **kwargs):
    import os
    log_metric(f"seen_on_{os.environ.get('RANK', 0)}", 1.0)
    return [float(index % 2) for index in range(len(completions))]
"""
SICK = {
    "grpo.rewards": [{"function": "rewards.py:odd"}, {"function": "rewards.py:never"}],
    "train.steps": 12,
    "train.learning_rate": 1e-4,
    "expect.patience": 5,
}
NEVER_FIRED = "`never` never fired: it was 0 for every completion in steps 1 to {}."


@pytest.fixture
def project(project):
    project.write("rewards.py", REWARDS + MORE_REWARDS)
    return project


def test_a_warning_is_printed_once_across_a_resume_and_verify_and_audit_agree(project):
    changes = SICK | {"train.save_every": 9}
    spec = project.spec("grpo", changes)
    first = train(spec, before=killed_at(11))
    assert first.log.count("warning  reward-fires: " + NEVER_FIRED.format(10)) == first.log.count("reward-fires") == 1
    run = train(spec, resume=True)
    assert "reward-fires" not in run.log
    verified, audited = run.verified(), expspec("audit", run.folder, "--json")
    for result in (verified, audited):
        (finding,) = result.findings("warn")
        assert (finding["message"], finding["steps"], finding["reward"]) == (NEVER_FIRED.format(12), [1, 12], "never")
        assert (result.code, "warning" in result.json["summary"]) == (0, True)
    assert verified.json["summary"].endswith("It has 1 warning: reward-fires.")

    def verdict(**expect):
        other = changes | {f"expect.{name}": value for name, value in expect.items()}
        return run.verify(project.spec("grpo", other, name="other.yaml"))

    (failure,) = verdict(fail_on="reward-fires").findings("fail")
    assert (failure["rule"], failure["field"]) == ("reward-fires", "expect.fail_on")
    assert verdict(accept={"reward-fires/odd": "Another reward."}).rules("warn") == {"reward-fires"}
    excepted = verdict(fail_on="reward-fires", accept={"reward-fires/never": "It is for the second stage."})
    assert (excepted.code, "reward-fires" in excepted.rules("warn")) == (0, False)


def test_an_accepted_rule_is_silent_and_its_reason_is_shown(project):
    run = train(project.spec("grpo", SICK | {"expect.accept": {"reward-fires": "It is for\nthe second stage."}}))
    assert "reward-fires" not in run.log
    for command in (("verify", run.spec, run.folder), ("audit", run.folder)):
        result = expspec(*command, "--json")
        (finding,) = result.findings(rule="reward-fires")
        assert (finding["status"], finding["accepted"]) == ("pass", "It is for the second stage.")
        assert "warning" not in result.json["summary"]
        assert "Accepted: It is for the second stage." in expspec(*command).out


def test_a_named_rule_stops_every_rank_and_copies_are_counted_over_them(project):
    changes = {
        "grpo.rewards": [{"function": "rewards.py:noise"}],
        "grpo.temperature": 1e-4,
        "grpo.prompts_per_rollout": 1,
        "target.devices_per_node": 2,
        "expect.fail_on": ["completions-differ"],
    }
    run = train(project.spec("grpo", SICK | changes | {"train.steps": 22, "expect.patience": 30}))
    assert (run.codes, len(run.record.steps), (run.folder / "model").exists()) == ([0, 0], 20, False)
    result = run.verify()
    (failure,) = result.findings(rule="completions-differ")
    assert failure["status"] == "fail"
    assert result.json["summary"] == "100% of the groups were identical copies of one completion, in steps 1 to 20."
    assert expspec("audit", run.folder, "--json").code == 1
    assert {"seen_on_0", "seen_on_1"} <= run.record.steps[0].metrics.keys()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"trl.generation_kwargs": {"suppress_tokens": [0, 1]}}, "truncated at the length limit"),
        ({"grpo.temperature": 1e-4}, "identical copies"),
    ],
)
def test_the_cause_of_equal_rewards_is_named(project, changes, cause):
    dead = {"grpo.rewards": [{"function": "rewards.py:never"}], "expect.patience": 2}
    assert cause in train(project.spec("grpo", dead | changes)).verify().json["summary"]


SCRIPT = """
import datasets, trl
from expspec.runtime import ExpspecCallback
def rows(text):
    return datasets.Dataset.from_list([dict(text=text)] * 8)
args = trl.SFTConfig(
    {out!r}, max_steps=12, learning_rate=2e-2, eval_strategy="steps", eval_steps=4, eval_on_start=True, logging_steps=5,
    use_cpu=True, bf16=False, save_strategy="no", disable_tqdm=True, gradient_checkpointing=False,
)
trainer = trl.SFTTrainer({base!r}, args, train_dataset=rows("w1 w2 w3 w4"), eval_dataset=rows("w5 w6 w7 w8 w9 w10 w11"))
trainer.add_callback(ExpspecCallback(trainer, {options}))
trainer.train()
"""


@pytest.mark.parametrize(("options", "code"), [("", 0), ("fail_on=['held-out-loss-stable']", 1)])
def test_the_callback_sees_the_held_out_loss(project, options, code):
    out, log = project / "out", project / "log"
    assert in_ranks(SCRIPT.format(out=str(out), base=str(project / "base"), options=options), log) == [code]
    assert log.read_text().count("The held-out loss climbed") == 1
    result = expspec("audit", out, "--log-only", "--json")
    assert (result.code, result.rules("fail" if code else "warn")) == (code, {"held-out-loss-stable"})
    # The trainer logs means over five steps, and the record has each step's own value.
    logged = re.search(r"'entropy': '?([\d.]+)", log.read_text())[1]
    assert fmean(step.metrics["entropy"] for step in read_record(out).steps[:5]) == pytest.approx(float(logged), 1e-3)


def test_a_foreign_run_is_judged_by_the_spec(project):
    write_log(project / "foreign", grpo_entries(**{"rewards/never/mean": 0.0}))
    spec = project.spec("grpo", {"expect.fail_on": "reward-fires"})
    assert "reward-fires" in expspec("verify", spec, project / "foreign", "--json").rules("fail")


@pytest.mark.parametrize(
    ("expect", "words"),
    [
        ({"fail_on": ["reward-fire"]}, "reward-fires"),
        ({"accept": {"kl-bound": "Why."}}, "the closest is `kl-bounded`"),
        ({"accept": {"kl-bounded": " "}}, "must give a reason"),
        ({"accept": {"kl-bounded/odd": "Why."}}, "only for reward-fires"),
        ({"accept": {"kl-bounded": "Why."}, "fail_on": "kl-bounded"}, "in both"),
    ],
)
def test_a_wrong_expectation_is_refused(project, expect, words):
    result = expspec("validate", project.spec("grpo", {"expect": expect}, pin=False))
    assert result.code != 0
    assert words in result.text


def test_the_expectations_leave_the_digest_alone(project):
    changes = {"expect.fail_on": "kl-bounded", "expect.accept": {"reward-fires": "Why."}}
    assert project.validate("grpo", changes).json["digest"] == project.validate("grpo").json["digest"]
