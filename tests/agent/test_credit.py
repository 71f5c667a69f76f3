"""Shaping and advantages, on cases small enough to work out here."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from expspec.features.agents.runtime.advantages import discounted, returns_to_go, shaping_terms, step_advantages
from expspec.spec.environment import Shaping

PATH = [0.25, 0.5, 0.25, 1.0]


@pytest.mark.parametrize(
    ("settings", "terms"),
    [
        ({}, [0.25, -0.25, 0.75]),
        ({"gamma": 0.5}, [0.25 - 0.25, 0.125 - 0.5, 0.5 - 0.25]),
        ({"last_potential": "zero"}, [0.25, -0.25, -0.25]),
        ({"emit": "end"}, [0.75]),
        ({"emit": "end", "gamma": 0.5}, [0.125 - 0.25]),
        ({"emit": "end", "last_potential": "zero"}, [-0.25]),
    ],
)
def test_shaping_terms(settings, terms):
    assert shaping_terms(PATH, Shaping(**settings)) == terms


@given(st.lists(st.floats(-9, 9), min_size=2, max_size=26), st.floats(0.05, 1), st.sampled_from(["deltas", "end"]))
def test_the_terms_telescope(potentials, gamma, emit):
    total = discounted(shaping_terms(potentials, Shaping(gamma=gamma, emit=emit)), gamma)
    assert total == pytest.approx(gamma ** (len(potentials) - 1) * potentials[-1] - potentials[0], abs=1e-9)


def test_a_last_potential_of_zero_gives_every_ending_the_same_sum():
    zeroed = Shaping(last_potential="zero")
    assert sum(shaping_terms([0.25, 0.5, 1.0], zeroed)) == sum(shaping_terms([0.25, 0.0], zeroed)) == -0.25


def test_returns_are_discounted_to_their_own_step():
    assert returns_to_go([1.0, 0.0, 4.0], 0.5, 4) == [1 + 0.25 * 4, 0.5 * 4, 4.0, 0.0]


def test_each_step_is_compared_with_its_group_at_that_step():
    # Returns: [3, 2], [1, 1] and [2, 0], the last having ended. Their means are 2 and 1, and both deviations 1.
    rewards = [[1.0, 2.0], [0.0, 1.0], [2.0]]
    assert step_advantages(rewards, [0.0] * 3, 1.0, 3, "none").tolist() == [[1, 1], [-1, 0], [0, -1]]
    scaled = step_advantages([[4 * r for r in row] for row in rewards], [0.0] * 3, 1.0, 3, "group")
    assert torch.allclose(scaled, torch.tensor([[1.0, 1], [-1, 0], [0, -1]]) * 4 / 4.0001)


def test_batch_scaling_divides_by_the_deviation_over_all_groups():
    # The four returns 0, 2, 4 and 10 have variance 56 / 3.
    advantages = step_advantages([[0.0], [2.0], [4.0], [10.0]], [0.0] * 4, 1.0, 2, "batch")
    assert advantages[:, 0].tolist() == pytest.approx([n / (math.sqrt(56 / 3) + 1e-4) for n in (-1, 1, -3, 3)])


def test_episodes_that_end_alike_differ_only_with_credit_per_step():
    early, late = (shaping_terms(path, Shaping()) for path in ([0, 1, 1], [0, 0, 1]))
    assert sum(early) == sum(late)
    assert step_advantages([early, late], [0.0, 0.0], 1.0, 2, "none").tolist() == [[0, -0.5], [0, 0.5]]


def test_a_reward_for_the_whole_episode_counts_at_every_step():
    assert step_advantages([[0.0, 0.0], [0.0]], [3.0, 1.0], 0.5, 2, "none").tolist() == [[1, 1], [-1, -1]]


def test_an_episode_that_is_left_out_moves_no_baseline():
    assert step_advantages([[1.0], [], [3.0]], [0.0, math.nan, 0.0], 1.0, 3, "none").tolist() == [[-1], [0], [1]]


def test_rounding_is_not_scaled_up_into_an_advantage():
    assert not step_advantages([[0.1, 0.2], [0.1 + 1e-16, 0.2], [0.1, 0.2]], [0.35] * 3, 1.0, 3, "group").any()
