"""Potential-based shaping, and the advantage of each step."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from expspec.runtime.compat.helpers import nanstd
from expspec.runtime.hooks import groups_with_spread
from expspec.spec.environment import Shaping

# What TRL adds to a standard deviation before it divides by it.
_STD_FLOOR = 1e-4


def discounted(rewards: Sequence[float], gamma: float) -> float:
    return float(sum(gamma**step * reward for step, reward in enumerate(rewards)))


def shaping_terms(potentials: Sequence[float], shaping: Shaping) -> list[float]:
    """γΦ(s′) − Φ(s) for each step or, emitted at the end, one term: γᵀΦ(end) − Φ(start)."""
    values = [*potentials[:-1], potentials[-1] if shaping.last_potential == "keep" else 0.0]
    if shaping.emit == "end":
        return [shaping.gamma ** (len(values) - 1) * values[-1] - values[0]]
    return [shaping.gamma * after - before for before, after in pairwise(values)]


def returns_to_go(rewards: Sequence[float], gamma: float, length: int) -> list[float]:
    """The discounted return from each step on, padded with 0 to `length`."""
    returns = [0.0] * (length + 1)
    for step in reversed(range(len(rewards))):
        returns[step] = rewards[step] + gamma * returns[step + 1]
    return returns[:length]


def step_advantages(
    rewards: Sequence[Sequence[float]], whole: Sequence[float], gamma: float, group_size: int, scale: str
) -> torch.Tensor:
    """Advantages with one row per episode and one column per step.

    A step's return is compared with its group's returns at the same step, as GRPO compares whole episodes, so the first
    column is GRPO's own advantage. `whole` is each episode's episode-level reward, which counts at every step, or NaN
    to exclude the episode. Returns that differ only by rounding give exactly 0.
    """
    length = max(1, *map(len, rewards))
    returns = torch.tensor([returns_to_go(row, gamma, length) for row in rewards], dtype=torch.float64)
    returns += torch.tensor(whole, dtype=torch.float64).unsqueeze(1)
    groups = returns.view(-1, group_size, length)
    advantages = groups - groups.nanmean(dim=1, keepdim=True)
    if scale != "none":
        std = nanstd(groups, 1, keepdim=True) if scale == "group" else nanstd(returns, 0)
        advantages /= std + _STD_FLOOR
    spread = [groups_with_spread(returns[:, [step]], torch.ones(1), group_size) for step in range(length)]
    advantages *= torch.stack(spread, dim=1).unsqueeze(1)
    return advantages.view(-1, length).nan_to_num(0.0).float()
