"""Each health rule on a log that has its fault, and on healthy logs that resemble it."""

import math
import random
from pathlib import Path

import pytest

from expspec.core.rules import RULES
from expspec.record.series import HeldOutLoss, RewardStats, Series
from expspec.report.catalogue import all_rules
from expspec.spec.health_rules import HEALTH_RULES
from expspec.verify.health import check_health
from expspec.verify.health.live import HealthMonitor
from expspec.verify.steps.metrics import parse_row, step_of
from support.tensors import grpo_entries, sft_entries

TRUNCATED, TIED = "completions/clipped_ratio", "frac_reward_zero_std"
GAP, RATIO = "sampling/sampling_logp_difference/mean", "sampling/importance_sampling_ratio/mean"
COPIED, SAME, ANSWER = (f"completions/{name}" for name in ("copied_groups", "most_common_share", "most_common_id"))


def until(last, early, late):
    return lambda step: early if step <= last else late


def rising(step):
    return min(0.98, 0.2 + step / 60)


def linear(step, total=100):
    return 1e-5 * (1 - (step - 1) / total)


def series(entries, every=1, **settings):
    steps = tuple(step_of(parse_row(entry), every) for entry in entries)
    return Series(Path("log"), steps, len(steps) * every, **settings)


def warnings(entries, every=1, **settings):
    return [finding for finding in check_health(series(entries, every, **settings)) if finding.status == "warn"]


def grpo(every=1, **values):
    return warnings(grpo_entries(100, every, **values), every)


def sft(every=1, **values):
    return warnings(sft_entries(100, every, **values), every)


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize(
    ("log", "values", "rule", "words"),
    [
        (grpo, {"rewards/Tag/mean": 0.0, "rewards/Tag/std": 0.0}, "reward-fires", "`Tag` never fired"),
        (grpo, {"rewards/tag": 0.0}, "reward-fires", "it was 0 for every completion in steps 1 to 100"),
        (grpo, {"train/rewards/tag/mean": -1.0}, "reward-fires", "it was -1"),
        (grpo, {"rewards/length_penalty/mean": -1.0}, "reward-fires", "it was -1"),
        (grpo, {"rewards/logic/mean": lambda step: 0.1 * (step == 5)}, "reward-fires", "`logic` almost never"),
        (grpo, {"rewards/judge/mean": None}, "reward-gives-scores", "`judge` always abstained"),
        (grpo, {"rewards/judge/mean": until(30, 0.5, None)}, "reward-gives-scores", "in steps 31 to 100"),
        (grpo, {"rewards/tag/mean": until(30, 0.2, 0.0)}, "reward-keeps-firing", "stayed at 0 in steps 31 to 100"),
        (grpo, {"rewards/tag/mean": until(30, -0.2, -1.0)}, "reward-keeps-firing", "stayed at -1"),
        (grpo, {"rewards/tag/mean": until(99, 0.2, -math.inf)}, "reward-finite", "not finite in 1 of"),
        (grpo, {"reward": until(70, 0.8, 0.1)}, "reward-holds", "collapsed: from 0.8"),
        (grpo, {"reward": until(70, -1.0, -3.0)}, "reward-holds", "to -3"),
        (grpo, {"entropy": lambda step: 0.8 * 0.93**step}, "entropy-holds", "the reward did not rise"),
        (grpo, {"entropy": until(50, 0.5, 6.0)}, "entropy-bounded", "from 0.5"),
        (grpo, {"kl": until(60, 0.01, 1.5)}, "kl-bounded", "per token"),
        (grpo, {"kl": until(60, 0.01, 9.0), "reward": rising}, "kl-bounded", "to 9"),
        (grpo, {"objective/kl": lambda step: 3.0 * step}, "kl-bounded", "per completion"),
        (grpo, {"objective/kl": lambda step: -step}, "kl-bounded", "negative"),
        (grpo, {TRUNCATED: 0.7}, "completions-finish", "70% of the completions were truncated"),
        (grpo, {TRUNCATED: until(70, 0.0, 1.0)}, "completions-finish", "60%"),
        (grpo, {TRUNCATED: 1.0, "completions/mean_length": 8}, "completions-finish", "100%"),
        (grpo, {"completion_length": lambda step: 200 - step % 3}, "completions-finish", "seems to be 200"),
        (grpo, {"completion_length": lambda step: 511.5 - step / 10}, "completions-finish", "seems to be 512"),
        (grpo, {COPIED: 0.9}, "completions-differ", "90% of the groups were identical"),
        (grpo, {SAME: until(40, 0.1, 1.0), ANSWER: 7, "reward": rising}, "answers-depend-on-prompt", "100%"),
        (grpo, {TIED: 0.9, "reward": 0.1}, "groups-have-signal", "Only 10% of the groups"),
        (grpo, {TIED: 0.9, "reward": 1.3, "rewards/a/mean": 0.3, "rewards/a/std": 0.4}, "groups-have-signal", "10%"),
        (grpo, {"grad_norm": until(45, 1.0, 0.0)}, "updates-continue", "steps 46 to 100: the gradient was zero"),
        (sft, {"learning_rate": until(45, 1e-4, 0.0)}, "updates-continue", "the learning rate was 0"),
        (grpo, {GAP: lambda step: 0.01 + step / 500}, "sampler-keeps-up", "stale"),
        (grpo, {GAP: 0.9}, "sampler-keeps-up", "0.9 per token"),
        (grpo, {RATIO: 0.57}, "importance-weights-near-one", "averaged 0.57"),
        (sft, {"loss": 10.82}, "loss-below-chance", "among 50,011 tokens"),
        (sft, {"loss": 0.6931}, "loss-below-chance", "two choices"),
        (sft, {"loss": 0.0}, "loss-above-zero", "exactly 0"),
        (sft, {"loss": until(60, 1.2, 0.0), "grad_norm": ...}, "loss-above-zero", "steps 61 to 100"),
        (sft, {"loss": 0.6931, "rewards/margins": 0.0}, "margins-grow", "stuck"),
        (sft, {"loss": 0.5, "rewards/margins": -0.002, "kl": 9.0}, "margins-grow", "-0.002"),
        (sft, {"grad_norm": lambda step: math.nan if step % 3 == 0 else 1.0}, "gradients-finite", "NaN or infinite"),
        (sft, {"learning_rate": lambda s: linear(s if s <= 60 else s - 60)}, "learning-rate-continues", "restarted"),
        (sft, {"learning_rate": lambda s: linear((s - 1) % 50 + 1, 50)}, "learning-rate-continues", "restarted"),
        (sft, {"learning_rate": lambda s: min(1, (s % 60) / 20)}, "learning-rate-continues", "come down to 0"),
    ],
)
def test_a_fault_is_named_with_its_steps(log, values, rule, words, every):
    (finding,) = log(every, **values)
    assert finding.rule == rule
    assert words in finding.message
    assert 1 <= finding.steps[0] <= finding.steps[1] <= 100
    assert finding.fix


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize(
    ("log", "values"),
    [
        (grpo, {"rewards/format/mean": 1.0, "rewards/format/std": 0.0}),
        (grpo, {"rewards/format/mean": until(60, 0.0, 0.4)}),
        (grpo, {"rewards/format/mean": until(99, 0.0, 0.4)}),
        (grpo, {"rewards/signed/mean": 0.0, "rewards/signed/std": 1.0}),
        (grpo, {"rewards/sparse/mean": lambda step: 0.1 * (step % 15 == 0)}),
        (grpo, {"rewards/overlong_penalty/mean": 0.0}),
        (grpo, {"rewards/print_completions/mean": 0.0, "rewards/no_reward/mean": 0.0}),
        (grpo, {"rewards/length/mean": until(30, -0.5, 0.0)}),
        (grpo, {"rewards/errors/mean": until(30, 0.5, 0.0), "rewards/errors/weight": -1}),
        (grpo, {"rewards/watched/mean": 0.0, "rewards/watched/weight": 0}),
        (grpo, {"rewards/maths/mean": lambda step: None if step % 2 else 0.5}),
        (grpo, {"reward": lambda step: 0.1 if 40 < step < 60 else 0.8}),
        (grpo, {"reward": until(50, 0.8, 0.7)}),
        (grpo, {"reward": rising, "entropy": lambda step: 0.8 * 0.93**step, TIED: until(40, 0.2, 0.9)}),
        (grpo, {"reward": rising, TIED: until(45, 0.2, 1.0), "grad_norm": until(45, 1.0, 0.0)}),
        (grpo, {"reward": rising, COPIED: until(40, 0.0, 0.95)}),
        (grpo, {"entropy": 0.03}),
        (grpo, {"loss": until(10, -0.6, 0.01)}),
        (grpo, {"entropy": until(50, 0.1, 0.4)}),
        (grpo, {"kl": lambda step: 1e7 if step % 20 == 0 else 0.4}),
        (grpo, {"kl": until(60, 0.01, 1.5), "reward": rising}),
        (grpo, {"objective/kl": lambda step: step / 5}),
        (grpo, {TRUNCATED: 0.3}),
        (grpo, {TRUNCATED: until(60, 0.9, 0.1)}),
        (grpo, {TRUNCATED: 0.9, "completions/mean_length": 7.8}),
        (grpo, {"completion_length": 20.0}),
        (grpo, {"completion_length": until(20, 256.0, 190.5)}),
        (grpo, {SAME: 1.0, ANSWER: lambda step: step % 4}),
        (grpo, {GAP: 0.03, RATIO: 0.8}),
        (sft, {"loss": lambda step: 11 - step / 50}),
        (sft, {"loss": 10.0, "mean_token_accuracy": 0.7}),
        (sft, {"loss": lambda step: round(0.8**step, 4), "grad_norm": ...}),
        (sft, {"loss": lambda step: 0.69 - step / 300, "rewards/margins": lambda step: step / 50}),
        (sft, {"entropy": until(20, 2.0, 0.01)}),
        (sft, {"grad_norm": until(15, math.inf, 1.0)}),
        (sft, {"learning_rate": lambda step: min(step / 20, 1) * linear(step)}),
        (sft, {"learning_rate": lambda step: 1 + math.cos(math.pi * ((step - 1) % 25) / 25)}),
        (sft, {"learning_rate": lambda step: linear(step, 25) + (step == 25) * -4e-7 if step <= 25 else linear(step)}),
    ],
)
def test_a_healthy_log_raises_nothing(log, values, every):
    assert log(every, **values) == []


def test_a_reward_that_fired_once_and_one_with_a_negative_weight():
    (rare,) = grpo(**{"rewards/tag/mean": lambda step: 0.1 * (step == 17)})
    assert (rare.reward, "in all but 1 of 100 batches" in rare.message) == ("tag", True)
    (stuck,) = grpo(**{"rewards/errors/mean": 1.0, "rewards/errors/weight": -1})
    assert stuck.rule == "reward-fires"


def test_an_old_log_shows_tied_groups_as_a_spread_of_zero():
    (finding,) = grpo(**{TIED: ..., "reward": 0.02, "reward_std": lambda step: 0.2 * (step % 10 == 0)})
    assert finding.message.startswith("At most 10% of the groups had signal")


def test_a_few_steps_are_not_judged():
    assert warnings(grpo_entries(9, **{"rewards/tag/mean": 0.0, TRUNCATED: 1.0, TIED: 0.9})) == []


@pytest.mark.parametrize(
    ("losses", "climbs"),
    [
        ([2.0, 1.2, 1.0, 1.08, 1.15], True),
        ([1.0, 1.4], True),
        ([2.0, 1.0, 1.03, 1.06], False),
        ([2.0, 1.0, 1.01, 1.15], False),
        ([2.0, 1.0, 1.5, 0.9], False),
        ([0.002, 0.004, 0.008], False),
        ([1.0, math.nan], False),
    ],
)
def test_held_out_loss(losses, climbs):
    held_out = tuple(HeldOutLoss(10 * index, loss) for index, loss in enumerate(losses))
    found = warnings(sft_entries(), held_out=held_out)
    assert [finding.rule for finding in found] == ["held-out-loss-stable"] * climbs
    assert warnings(grpo_entries(), held_out=held_out) == []
    assert warnings(sft_entries(), held_out=held_out, exports_best=True) == []


def test_a_record_has_a_restarted_rate_only_where_a_script_resumed():
    entries = sft_entries(100, learning_rate=lambda step: linear(step if step <= 60 else step - 60))
    found = [len(warnings(entries, is_record=True, resumed_at=at)) for at in ((), (30,), (60,))]
    assert found == [0, 0, 1]


def noisy_run(seed, steps):
    """A run that neither learns nor fails, with a reward of 0 or 1 on two groups of four per step."""
    rng = random.Random(seed)
    for step in range(1, steps + 1):
        chances = [rng.betavariate(1, 1.5) for _ in range(2)]
        groups = [[float(rng.random() < chance) for _ in range(4)] for chance in chances]
        mean, tied = sum(map(sum, groups)) / 8, sum(len(set(group)) == 1 for group in groups) / 2
        spread = math.sqrt(mean * (1 - mean))
        yield step_of(parse_row({"step": step, "reward": mean, "reward_std": spread, TIED: tied}))._replace(
            grad_norm=1 - tied, rewards={"task": RewardStats(mean, spread)}, entropy=rng.lognormvariate(-1, 0.5)
        )


def test_noise_alone_rarely_warns_although_a_live_run_is_checked_again_and_again():
    def warns(seed):
        monitor = HealthMonitor(series([]))
        return any(map(monitor.see, noisy_run(seed, 80)))

    assert sum(map(warns, range(40))) <= 1


def test_a_long_run_is_checked_ever_less_often(monkeypatch):
    sizes = []
    monkeypatch.setattr("expspec.verify.health.live.check_health", lambda run: sizes.append(len(run.steps)) or [])
    monitor = HealthMonitor(series([]))
    for step in series(sft_entries(1)).steps * 20_000:
        monitor.see(step)
    assert sum(sizes) <= 52 * 20_000
    assert sizes[0] == 20
    assert sizes[-1] >= 0.98 * 20_000


def test_no_values_crash_a_rule():
    rng = random.Random(0)
    odd = [0.0, 1.0, -1.0, 0.5, 1e308, -1e308, 5e-324, math.nan, math.inf, -math.inf, None, 256.0]
    keys = ["loss", "grad_norm", "learning_rate", "reward", "reward_std", "kl", "objective/kl", "entropy", "rewards/a"]
    keys += ["rewards/a/std", "rewards/margins", "completion_length", TRUNCATED, TIED, GAP, RATIO, COPIED, SAME]
    for _ in range(400):
        values = {key: rng.sample(odd, rng.choice([1, 2, 5])) for key in rng.sample(keys, rng.randrange(len(keys)))}
        count = rng.choice([0, 1, 2, 3, 12, 30])
        entries = [{"step": n} | {key: rng.choice(pool) for key, pool in values.items()} for n in range(count)]
        assert all(finding.rule in HEALTH_RULES for finding in warnings(entries, rng.choice([1, 50])))


def test_expect_can_name_exactly_the_rules_that_exist():
    from expspec.verify import health

    modules = (health.rewards, health.collapse, health.completions, health.groups, health.sampler, health.loss)
    declared = [vars(module).values() for module in (*modules, health.optimizer)]
    ids = {rule.id for rule in RULES.values() if any(rule is value for values in declared for value in values)}
    assert ids <= set(HEALTH_RULES) <= all_rules().keys()


@pytest.mark.parametrize(
    ("logged", "expected"),
    [
        (
            {
                "actor/pg_loss": "0.02",
                "actor/lr": "0.000",
                "critic/score/mean": "0.4",
                "critic/advantages/max": "0.000",
            },
            {"loss": 0.02, "reward": 0.4, "flat_groups": 1.0},
        ),
        (
            {"actor/lr": "np.float64(7e-06)", "critic/score/max": 1, "critic/score/min": 1, "response_length/mean": 9},
            {"learning_rate": 7e-6, "reward_std": 0.0, "length": 9},
        ),
        (
            {"loss/policy_avg": -0.01, "objective/scores": 1.5, "objective/kl": 6, "policy/entropy_avg": 0.7},
            {"loss": -0.01, "reward": 1.5, "sequence_kl": 6, "entropy": 0.7},
        ),
        ({"rewards/chosen": 1, "rewards/accuracies": 1, "rewards/margins": 2, "eval_rewards/a": 1}, {"margin": 2}),
        (
            {"rewards / My Reward / mean": "1", "rewards / My Reward / std": "2", "rewards/My Reward/max": 3},
            {"rewards": {"My Reward": RewardStats(1, 2)}},
        ),
    ],
    ids=["verl", "verl with numpy", "ppo", "dpo", "notebook"],
)
def test_the_names_of_other_trainers(logged, expected):
    empty = step_of(parse_row({}))
    assert step_of(parse_row(logged)) == empty._replace(**expected)
