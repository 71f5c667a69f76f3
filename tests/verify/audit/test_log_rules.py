import math
import random
from pathlib import Path

import pytest

from expspec.record.series import Series
from expspec.verify.audit import audit
from expspec.verify.health import check_health
from expspec.verify.steps.from_record import series_step
from expspec.verify.steps.statistics import training_statistics
from support.record import step
from support.tensors import grpo_entries, messages, sft_entries, statuses, write_log

DEAD = {"log-shows-signal": "fail"}
UNSURE = {"log-shows-signal": "unverified"}
THIN = {"log-shows-steady-signal": "warn"}
FLAT = {"reward": 1.0, "reward_std": 0.0, "frac_reward_zero_std": 1.0, "loss": 0.0, "grad_norm": 0.0}
KL = {"kl": 0.006, "grad_norm": 0.008, "loss": 2e-4}
OLD = {"frac_reward_zero_std": ...}
ROUNDING = {"frac_reward_zero_std": 0.0, "loss": -3e-4, "grad_norm": 4e-4}


@pytest.fixture
def judge(tmp_path):
    return lambda entries, **state: audit(write_log(tmp_path, entries, **state), log_only=True)


def series(steps, **settings):
    return Series(Path("record.jsonl"), tuple(map(series_step, steps)), len(steps), is_record=True, **settings)


def first(steps, early, late):
    return lambda step: early if step <= steps else late


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize(
    ("make", "values", "words"),
    [
        (grpo_entries, FLAT, "constant within every group"),
        (grpo_entries, FLAT | KL, "constant within every group"),
        (grpo_entries, FLAT | KL | OLD, "constant within every group"),
        (grpo_entries, FLAT | {"reward_std": 0.5}, "differed between prompts"),
        (grpo_entries, FLAT | {"reward_std": 0.5, "frac_reward_zero_std": 0.0}, "differed between prompts"),
        (grpo_entries, ROUNDING | {"reward": 0.35, "reward_std": 3e-8}, "rounding error"),
        (grpo_entries, ROUNDING | {"reward": -73.3, "reward_std": 8e-6, "grad_norm": 0.1}, "rounding error"),
        (grpo_entries, ROUNDING | {"reward": 0.5, "reward_std": 0.2}, "rounding error"),
        (grpo_entries, FLAT | {"reward": None, "reward_std": None, "frac_reward_zero_std": 0.0}, "None or NaN"),
        (grpo_entries, FLAT | {"tools/failure_frequency": 1.0}, "every tool call failed"),
        (grpo_entries, {"loss": 0.0, "grad_norm": 0.0, "completions/clipped_ratio": 1.0}, "truncated"),
        (grpo_entries, FLAT | {"reward": 0.0, "completions/clipped_ratio": 0.97}, "truncated at the length limit"),
        (grpo_entries, FLAT | OLD | {"completion_length": 256.0}, "truncated at the length limit"),
        (grpo_entries, {"grad_norm": 0.0}, "gradient was zero"),
        (grpo_entries, {"learning_rate": 0.0}, "learning rate was 0"),
        (sft_entries, {"learning_rate": 0.0}, "learning rate was 0"),
        (sft_entries, {"loss": 0.0, "grad_norm": 0.0}, "no supervised token"),
        (sft_entries, {"loss": 0.0, "grad_norm": ...}, "no supervised token"),
        (sft_entries, {"loss": 4.2, "grad_norm": 0.0}, "gradient was zero"),
    ],
)
def test_a_dead_run_fails_with_its_cause(judge, make, values, words, every):
    report = judge(make(40, every, **values))
    assert statuses(report) == DEAD | ({"completions-finish": "warn"} if "truncated" in words else {})
    assert words in report.summary
    assert (report.updates.steps, report.updates.effective) == (40, 0)


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize(
    ("make", "values"),
    [
        (grpo_entries, {"loss": 0.0}),
        (grpo_entries, {"loss": 0.0, "grad_norm": 5e-4}),
        (grpo_entries, {"frac_reward_zero_std": 0.9, "reward": 0.95}),
        (grpo_entries, {"reward": 1000.0, "reward_std": 0.01}),
        (grpo_entries, {"rewards/abstains/mean": lambda step: None if step % 2 else 0.5}),
        (grpo_entries, KL | OLD),
        (grpo_entries, KL | {"loss": 3e-4, "grad_norm": 2e-3}),
        (grpo_entries, {"reward_std": first(30, 0.2, 0.0), "grad_norm": first(30, 1.0, 0.0)}),
        (sft_entries, {"learning_rate": first(1, 0.0, 1e-4)}),
        (sft_entries, {"learning_rate": first(39, 1e-4, 0.0)}),
        (sft_entries, {"grad_norm": 80.0}),
        (sft_entries, {"grad_norm": first(5, math.inf, 1.0)}),
        (sft_entries, {"grad_norm": lambda step: {10: math.nan, 20: None}.get(step, 1.0)}),
        (sft_entries, {"grad_norm": ...}),
        (sft_entries, {"loss": 4.2}),
        (sft_entries, {"loss": first(10, 0.3, 0.0), "grad_norm": 1e-4}),
        (sft_entries, {"rewards/chosen": 0.0, "rewards/margins": 0.0, "reward": None}),
    ],
)
def test_a_healthy_run_raises_no_alarm(judge, make, values, every):
    assert statuses(judge(make(40, every, **values))) == {}


def test_tiny_gradients_that_raise_the_reward_are_not_rounding_error(judge):
    assert statuses(judge(grpo_entries(40, **ROUNDING, reward=lambda step: step / 40))) == {}


def test_steps_that_reuse_a_rollout_share_its_verdict(judge):
    rewards = {key: lambda step, value=FLAT[key]: value if step % 2 else ... for key in list(FLAT)[:3]}
    assert statuses(judge(grpo_entries(**KL, **rewards))) == DEAD


@pytest.mark.parametrize("more", [{}, KL])
def test_signal_on_the_first_step_only_warns_at_any_interval(judge, more):
    every_step = judge(grpo_entries(1) + grpo_entries(20, **FLAT | more)[1:])
    assert statuses(every_step) == THIN
    assert every_step.updates.effective == 1
    window = FLAT | more | {"reward_std": 0.02, "frac_reward_zero_std": 0.9}
    sampled = judge(grpo_entries(10, 10, **window) + grpo_entries(20, 10, **FLAT | more)[1:])
    assert statuses(sampled) == THIN
    assert sampled.updates.effective is None


def test_many_tied_steps_warn_unless_the_reward_rose(judge):
    tied = {key: lambda step, v=v: v * (step % 3 == 0) for key, v in {"reward_std": 0.5, "grad_norm": 1.0}.items()}
    assert statuses(judge(grpo_entries(90, **OLD, **tied, reward=0.1))) == THIN
    assert statuses(judge(grpo_entries(90, **OLD, **tied, reward=lambda step: step / 900))) == {}


def test_ppo_has_no_gradient_norm_but_its_kl_shows_the_updates(judge):
    ppo = {"loss": ..., "grad_norm": ..., "loss/policy_avg": -0.01, "objective/scores": 0.5}
    assert statuses(judge(sft_entries(**ppo, **{"objective/kl": lambda step: step / 2}))) == {}
    assert statuses(judge(sft_entries(**ppo, **{"objective/kl": 0.0}))) == UNSURE


def test_a_zero_gradient_at_every_one_of_many_samples_is_not_chance(judge):
    assert statuses(judge(grpo_entries(500, 10, grad_norm=0.0, frac_reward_zero_std=0.3))) == DEAD


@pytest.mark.parametrize(
    "entries",
    [
        sft_entries(loss=2.0, grad_norm=...),
        sft_entries(grad_norm=0.0),
        sft_entries(20, 20, learning_rate=0.0),
        grpo_entries(**ROUNDING | {"loss": 2e-5}),
        grpo_entries(**KL | {"loss": first(3, -4e-4, 2e-4)}),
    ],
    ids=[
        "no gradient, flat loss",
        "zero gradient, falling loss",
        "only the schedule's end",
        "tiny advantages",
        "the same under KL",
    ],
)
def test_a_log_that_cannot_decide_is_unverified(judge, entries):
    assert statuses(judge(entries)) == UNSURE


def test_a_log_without_steps(judge):
    assert statuses(judge([], global_step=20)) == UNSURE
    assert statuses(judge([], global_step=0, max_steps=20)) == DEAD
    assert statuses(judge([{"step": 20, "train_runtime": 1.0, "reward": 1.0, "reward_std": 0.0}])) == DEAD


@pytest.mark.parametrize(("every", "good"), [(1, 15), (1, 19), (10, 10)])
def test_gradients_that_never_recover_fail(judge, every, good):
    report = judge(sft_entries(20, every, loss=first(good, 2.0, 0.0), grad_norm=first(good, 1.0, math.nan)))
    assert statuses(report) == {"log-ends-finite": "fail"}
    assert f"From step {good + every}" in messages(report)


def test_one_skipped_last_step_is_no_failure(judge):
    assert statuses(judge(sft_entries(grad_norm=first(19, 1.0, math.inf)))) == {}
    assert statuses(judge(sft_entries(20, 5, grad_norm=first(19, 1.0, math.inf)))) == {"log-ends-finite": "warn"}


@pytest.mark.parametrize(
    ("loss", "diverged"),
    [
        (first(20, 1.3, 7.5), True),
        (first(1, 2.0, 9.0), True),
        (lambda step: 4.1 if step == 1 else 1e4 * (1 + step % 3), True),
        (lambda step: 4 - step / 20 if step < 60 else 3.8, True),
        (lambda step: 9.0 if 40 < step < 50 else 1.5, False),
        (lambda step: 9.0 if step == 100 else 1.5, False),
        (lambda step: random.Random(step).lognormvariate(0, 0.8), False),
        (lambda step: step * 1e-4, False),
    ],
)
def test_divergence(judge, loss, diverged):
    assert statuses(judge(sft_entries(100, loss=loss))) == ({"loss-stable": "warn"} if diverged else {})


def test_noisy_flat_losses_rarely_look_diverged():
    def alarms(seed, length):
        draw = random.Random(seed).lognormvariate
        steps = [step(n, loss=draw(0.3, 0.4)) for n in range(length)]
        return any(finding.status == "warn" for finding in check_health(series(steps)))

    assert sum(alarms(seed, length) for seed in range(100) for length in (4, 6, 10, 20, 100)) <= 2


def test_statistics_of_recorded_steps():
    norms = {1: math.nan, 2: None}
    steps = [step(n, grad_norm=norms.get(n, n / 50), loss=float(n)) for n in range(1, 101)]
    table, statistics = training_statistics(series(steps, max_grad_norm=1.5))
    assert statistics == {
        "mean_loss_last_50": 75.5,
        "token_accuracy_last_50": None,
        "median_grad_norm": pytest.approx(1.03),
        "clipping_rate": 25 / 98,
        "max_grad_norm": 1.5,
    }
    assert table.rows[0] == ("mean loss, last 50 steps", "75.5")
    assert training_statistics(series([]))[0].rows == []


def test_the_last_50_steps_are_steps_and_not_entries(judge):
    assert judge(sft_entries(1000, 10, loss=first(950, 9.0, 1.0))).details["statistics"]["mean_loss_last_50"] == 1
