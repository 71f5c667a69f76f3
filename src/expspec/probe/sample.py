"""The groups of a probe's record, their statistics, and the series that the health rules read."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from expspec.record.probe import Group, ProbeRollout, Scores
from expspec.record.samples import Completion, choose_ends
from expspec.record.series import RewardStats, Series, SeriesStep

_OF_TEACHERS_ALONE = "no_reward"
"""TRL requires a reward function, so a spec that has only teachers gets a placeholder."""


@dataclass(frozen=True)
class Sample:
    """At least one rollout."""

    rollouts: Sequence[ProbeRollout]

    @cached_property
    def groups(self) -> list[Group]:
        return [group for rollout in self.rollouts for group in rollout.groups]

    @cached_property
    def with_signal(self) -> int:
        return sum(group.signal for group in self.groups)

    @property
    def weights(self) -> dict[str, float]:
        return self.rollouts[0].weights

    def total(self, scores: Scores) -> float | None:
        """The weighted sum of one completion's scores. None if every reward abstained."""
        pairs = zip(self.weights.values(), scores, strict=True)
        parts = [weight * score for weight, score in pairs if score is not None]
        return sum(parts) if parts else None

    def reward_statistics(self) -> dict[str, dict[str, Any]]:
        """By the reward's name. Its scores are unweighted, and `seconds` is its time in one rollout."""
        statistics = {}
        for column, (name, weight) in enumerate(self.weights.items()):
            if name == _OF_TEACHERS_ALONE:
                continue
            scores = [row[column] for group in self.groups for row in group.scores]
            times = [rollout.reward_seconds[name] for rollout in self.rollouts if name in rollout.reward_seconds]
            statistics[name] = {
                "weight": weight,
                **spread_of(scores),
                "abstained": scores.count(None) / len(scores),
                "groups_with_spread": sum(group.each_differs[column] for group in self.groups),
                "seconds": sum(times) / len(times) if times else None,
            }
        return statistics

    def ends(self) -> list[Completion]:
        """The best and the worst completions of all rollouts, best first."""
        kept = [completion for rollout in self.rollouts for completion in rollout.completions]
        totals = [math.nan if completion.reward is None else completion.reward for completion in kept]
        chosen = choose_ends(totals, [completion.prompt for completion in kept])
        return [kept[index].model_copy(update={"end": end}) for index, end in chosen.items()]

    def series(self, path: Path) -> Series:
        """One entry for each group, since a probe may be a single rollout."""
        entries = tuple(self._entry(number, group) for number, group in enumerate(self.groups, 1))
        return Series(path, entries, len(entries), is_record=True)

    def _entry(self, number: int, group: Group) -> SeriesStep:
        size, total, rewards = len(group.scores), spread_of(map(self.total, group.scores)), {}
        for column, (name, weight) in enumerate(self.weights.items()):
            own = spread_of(row[column] for row in group.scores)
            rewards[name] = RewardStats(math.nan if own["mean"] is None else own["mean"], own["std"], weight)
        [(commonest, count)] = Counter(group.answers).most_common(1)
        return SeriesStep(
            number,
            reward=total["mean"],
            reward_std=total["std"],
            flat_groups=float(not group.rewards_differ),
            truncated=sum(group.truncated) / size,
            length=sum(group.tokens) / size,
            rewards=rewards,
            copied_groups=float(count == size),
            same_answer=count / size,
            answer_id=float(commonest),
            effective=group.signal,
        )


def spread_of(scores: Iterable[float | None]) -> dict[str, float | None]:
    """The mean, the standard deviation and the range of the scores that were given. Some may be infinite."""
    given = [score for score in scores if score is not None]
    if not given:
        return dict.fromkeys(("mean", "std", "min", "max"))
    low, high = min(given), max(given)
    mean = low if low == high else sum(given) / len(given)
    std = math.sqrt(sum((score - mean) * (score - mean) for score in given) / max(1, len(given) - 1))
    return {"mean": mean, "std": std, "min": low, "max": high}
