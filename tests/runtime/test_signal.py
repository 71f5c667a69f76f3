import torch

from expspec.runtime.hooks import groups_with_spread
from expspec.runtime.weight_probe import WeightProbe

ONE = torch.ones(1)


def spread(*groups):
    rewards = torch.tensor([value for group in groups for value in group], dtype=torch.float32)
    return groups_with_spread(rewards[:, None], ONE, len(groups[0])).tolist()


def test_no_constant_has_spread_though_many_have_a_standard_deviation():
    constants = [[hundredths / 100] * 8 for hundredths in range(1, 100)]
    as_fp32 = torch.tensor(constants)
    assert (as_fp32.nanmean(dim=1) != as_fp32[:, 0]).any()
    assert not any(spread(*constants))


def test_rounding_is_no_spread_and_a_small_true_difference_is():
    one_ulp = torch.nextafter(torch.tensor(0.3), ONE).item()
    assert spread([0.3, one_ulp], [0.0, 1e-17], [0.0, 1e-6], [1000.0, 1000.01]) == [False, False, True, True]


def test_abstentions_are_left_out():
    nan = float("nan")
    assert spread([nan, nan, nan], [nan, 1.0, nan], [nan, 1.0, 0.0], [float("inf"), 0, 1]) == [
        False,
        False,
        True,
        False,
    ]


def test_one_moved_element_among_a_million_is_seen():
    weights = [torch.ones(1000, 1000, dtype=torch.bfloat16), torch.ones(7)]
    movement = WeightProbe(lambda: weights)
    movement.start()
    assert not movement.moved()
    weights[0][123, 457] += 2**-7
    assert movement.moved()
    assert not movement.moved()
