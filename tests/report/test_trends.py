"""The first and last values of the loss and the rewards, in the verdict."""

import json
import math
import re
from statistics import fmean

import pytest

from expspec.record.reader import read_record
from support.cli import expspec


def test_audit_shows_each_reward_of_a_log(grpo_log):
    log = grpo_log()
    trends = expspec("audit", log, "--log-only", "--json").json["trends"]
    ends = {"first": pytest.approx(0.2275), "last": pytest.approx(0.6775)}
    assert trends["rewards"]["accuracy"] == ends | {"first_steps": [1, 10], "last_steps": [91, 100]}
    assert trends.keys() == {"loss", "reward", "rewards", "length", "truncated", "entropy", "kl"}
    assert re.search(r"reward: accuracy +0.2275 +0.6775 +1-10 → 91-100", expspec("audit", log, "--log-only").out)


def test_a_reward_that_stopped_scoring_and_a_loss_that_became_nan_are_not_hidden(grpo_log):
    log = grpo_log(lambda step: {"rewards/format/mean": math.nan, "loss": math.nan} if step > 90 or step == 3 else {})
    text = expspec("audit", log, "--log-only").out
    assert re.search(r"reward: format +1 +no score", text) and re.search(r"\n  loss +nan +nan", text)


def test_a_rewards_name_stays_text_in_the_terminal(grpo_log):
    name = "[red]a\x1b[2J\u202eb"
    text = expspec("audit", grpo_log(lambda step: {f"rewards/{name}/mean": 0.0}), "--log-only").out
    assert r"reward: [red]a\x1b[2J\u202eb" in text and not re.search("[\x1b\u202e]", text)


def test_held_out_loss_is_that_of_the_first_and_the_last_evaluation(tmp_path):
    history = [{"step": n, "loss": 3 / n, "grad_norm": 1.0, "learning_rate": 1e-4} for n in range(1, 21)]
    history += [{"step": 20, "eval_loss": 0.5}]
    history.insert(10, {"step": 10, "eval_loss": 0.9})
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    trends = expspec("audit", tmp_path, "--log-only", "--json").json["trends"]
    assert trends["held_out_loss"] == {"first": 0.9, "last": 0.5, "first_steps": [10, 10], "last_steps": [20, 20]}
    assert (trends.keys(), trends["loss"]["first"]) == ({"loss", "held_out_loss"}, 2.25)


def test_verify_and_audit_show_the_same_of_a_recorded_run(runs):
    run = runs["improved"]
    trends = expspec("verify", run, run, "--json").json["trends"]
    last = fmean(step.metrics["rewards/low/mean"] for step in read_record(run).steps[-2:])
    assert trends["rewards"]["low"]["last"] == pytest.approx(last)
    assert trends == expspec("audit", run, "--json").json["trends"]
    assert "reward: low" in expspec("verify", run, run).out
