"""The sampler's mathematics, and the test that `verify` applies to its draws."""

import math
from collections import Counter

import pytest

from expspec.features.task_sampling.sampler import Draw, TaskSampler
from expspec.spec.sampling import Sampling
from expspec.verify.frequencies import FALSE_ALARMS, off_target, unlikely

# Tasks 0 to 2 are one app's, task 3 another's, and task 4 is in a category of its own.
TASKS = [("social", "chat"), ("social", "chat"), ("social", "chat"), ("social", "feed"), ("tools", "clock")]
PRIOR = {"social": 3, "tools": 1}
DRAWS = 6000


def sampler(seed=0, **settings):
    settings = Sampling(**settings)
    return TaskSampler(settings, [names[: len(settings.by)] for names in TASKS], seed)


def play(sampler, has_signal, count=DRAWS):
    draws = []
    for _ in range(count):
        draws.append(sampler.draw())
        sampler.tell(draws[-1], has_signal(draws[-1].task))
    return draws


def frequencies(draws):
    counts = Counter(draw.task for draw in draws)
    return [counts[task] / len(draws) for task in range(len(TASKS))]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1 / 5] * 5),
        ({"by": "category"}, [1 / 8] * 4 + [1 / 2]),
        ({"by": "category", "prior": PRIOR}, [3 / 16] * 4 + [1 / 4]),
        ({"by": ["category", "app"], "prior": PRIOR}, [1 / 8, 1 / 8, 1 / 8, 3 / 8, 1 / 4]),
        ({"by": "category", "prior": {"social": 1, "tools": 0}}, [1 / 4] * 4 + [0]),
    ],
    ids=["no categories", "equal prior", "flat", "hierarchical", "left out"],
)
def test_tasks_come_at_the_frequencies_that_the_prior_gives(settings, expected):
    assert frequencies(play(sampler(**settings), lambda _: True)) == pytest.approx(expected, abs=0.02)


def test_replay_repeats_tasks_with_signal_and_keeps_the_prior():
    draws = play(sampler(by="category", prior=PRIOR, replay_probability=0.5), lambda task: task == 0)
    fresh = 3 / 4 * 1 / 2 * 1 / 4
    assert frequencies(draws) == pytest.approx([3 / 4 * 1 / 2 + fresh, fresh, fresh, fresh, 1 / 4], abs=0.02)
    assert {draw.task for draw in draws if draw.how == "replay"} == {0}


def test_a_task_is_no_longer_replayed_once_its_rewards_are_equal():
    replaying = sampler(replay_probability=1)
    assert replaying.draw().replay_chance == 0
    replaying.tell(Draw(2, "fresh", 0), True)
    again = replaying.draw()
    assert again == Draw(2, "replay", 1)
    replaying.tell(again, False)
    assert replaying.draw().how == "fresh"


def test_adaptive_replay_follows_the_share_of_recent_fresh_groups_without_signal():
    adaptive = sampler(replay_probability=0.8, adaptive_replay=True)
    for task, signal in enumerate([True, False, False, False]):
        adaptive.tell(Draw(task, "fresh", 0), signal)
    adaptive.tell(Draw(0, "replay", 0.6), True)
    assert adaptive.draw().replay_chance == pytest.approx(0.8 * 3 / 4)
    for _ in range(32):
        adaptive.tell(Draw(0, "fresh", 0), True)
    assert adaptive.draw().replay_chance == 0


def test_ucb_tries_each_arm_and_then_takes_the_highest_bound():
    """Task 1 always has signal and task 0 never. 0's bound √(ln N) passes 1's, 1 + √(ln N / (N − 1)), at N = 10."""
    assert [math.sqrt(math.log(n)) > 1 + math.sqrt(math.log(n) / (n - 1)) for n in (9, 10)] == [False, True]
    tasks = [draw.task for draw in play(TaskSampler(Sampling(ucb=True), [(), ()], 0), bool, 11)]
    assert (sorted(tasks[:2]), tasks[2:]) == ([0, 1], [1] * 8 + [0])


def test_ucb_chooses_at_every_level_below_the_category_and_keeps_the_prior():
    draws = play(sampler(by=["category", "app"], prior=PRIOR, ucb=True), lambda task: task == 1)
    assert frequencies(draws) == pytest.approx([0, 3 / 4, 0, 0, 1 / 4], abs=0.02)


def test_ucb_spreads_a_rollout_whose_outcomes_are_not_yet_known():
    waiting = sampler(ucb=True)
    assert Counter(waiting.draw().task for _ in range(10)) == dict.fromkeys(range(5), 2)


def test_the_draws_follow_from_the_seed_alone():
    def tasks(seed, prior):
        return [draw.task for draw in play(sampler(seed, by="category", prior=prior), bool, 12)]

    assert tasks(0, PRIOR) == tasks(0, {"tools": 25, "social": 75}) != tasks(1, PRIOR)


@pytest.mark.parametrize("trials", [1, 8, 100, 800])
@pytest.mark.parametrize("chance", [0.001, 0.1, 0.5, 0.97])
def test_the_exact_chance_of_a_false_alarm_is_below_the_stated_one(trials, chance):
    alarms = [hits for hits in range(trials + 1) if unlikely({chance: trials}, hits)]
    assert sum(math.comb(trials, k) * chance**k * (1 - chance) ** (trials - k) for k in alarms) <= FALSE_ALARMS


def test_a_wrong_prior_is_told_from_chance():
    shares = {"a": 0.75, "b": 0.25}
    assert off_target(shares, Counter(a=570, b=230)) == []
    assert off_target(shares, Counter(a=510, b=290)) == ["a", "b"]
    assert off_target(shares | {"c": 0.0}, Counter(a=3, b=1, c=1)) == ["c"]
    assert off_target(shares, Counter(a=3, b=1, unknown=1)) == ["unknown"]
