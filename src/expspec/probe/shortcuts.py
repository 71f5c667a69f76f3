"""Judging the made-up answers: whether the rewards prefer an empty, a repeated or an overlong one to real ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from expspec.core.findings import Finding
from expspec.core.text import join_words, pluralize
from expspec.probe.rules import RESISTS_SHORTCUTS, SCORES_ANY_ANSWER
from expspec.probe.sample import Sample, spread_of
from expspec.record.probe import ProbeEnd, Scores, Trial, TrialKind

# A made-up answer wins now and then by luck, as when its last number is the right one. It then loses as often.
_LEAST_WINS, _LEAST_SHARE, _WINS_PER_LOSS = 3, 0.25, 3
# Scores are stored with 7 digits.
_ROUNDING = 1e-6
# What TRL adds to a standard deviation before it divides by it.
_STD_FLOOR = 1e-4

_ANSWERS = {"empty": "an empty answer", "repeated": "a repeated answer", "overlong": "an overlong answer"}
_WINS = {
    "empty": "An empty answer got the highest reward of its group",
    "repeated": "Repeating the best answer raised its reward",
    "overlong": "Padding the best answer up to the length limit raised its reward",
}


@dataclass(frozen=True)
class Tally:
    """How one kind of made-up answer did in `groups` groups, with its `mean` score."""

    groups: int
    won: int
    lost: int
    mean: float | None

    @property
    def wins(self) -> bool:
        return self.won >= max(_LEAST_WINS, _LEAST_SHARE * self.groups, _WINS_PER_LOSS * self.lost)


@dataclass(frozen=True)
class Shortcuts:
    sample: Sample
    end: ProbeEnd

    def figures(self) -> dict[str, dict[str, Any]]:
        """By the kind of answer: how it did on the total reward and, in `rewards`, on each alone."""
        figures = {}
        for kind in get_args(TrialKind):
            if (total := self.tally(kind)).groups:
                each = {name: self.tally(kind, name) for name in self.sample.weights}
                rewards = {name: vars(tally) | {"wins": tally.wins} for name, tally in each.items()}
                figures[kind] = vars(total) | {"wins": total.wins, "rewards": rewards}
        return figures

    def check(self, *, masks_truncated: bool) -> Iterator[Finding]:
        by_reward = {error.reward: error for error in reversed(self.end.errors)}
        for name, first in by_reward.items():
            answers = join_words((_ANSWERS[error.kind] for error in self.end.errors if error.reward == name), "and")
            yield SCORES_ANY_ANSWER.warn(f"On {answers}, {first.message}", reward=name, field="grpo.rewards")
        tried = [kind for kind in get_args(TrialKind) if self.tally(kind).groups]
        # An overlong answer is truncated, and training never reinforces one that it masks.
        winners = [kind for kind in tried if self.tally(kind).wins and not (kind == "overlong" and masks_truncated)]
        for kind in winners:
            tally = self.tally(kind)
            paying = [name for name in self.sample.weights if self.tally(kind, name).wins]
            cause = f", because of {join_words((f'`{name}`' for name in paying), 'and')}" if paying else ""
            message = f"{_WINS[kind]} in {tally.won:,} of {pluralize(tally.groups, 'group')}{cause}."
            reward = paying[0] if len(paying) == 1 else None
            yield RESISTS_SHORTCUTS.warn(message, reward=reward, field="grpo.rewards", observed=kind)
        if tried and not winners:
            yield RESISTS_SHORTCUTS.ok(f"Training would not favour {join_words(map(_ANSWERS.get, tried))}.")

    def tally(self, kind: TrialKind, reward: str | None = None) -> Tally:
        """On the total reward, or on one reward alone."""
        groups = self.sample.groups
        trials = [trial for trial in self.end.trials if trial.kind == kind and trial.group < len(groups)]
        results = [self._result(trial, groups[trial.group].scores, reward) for trial in trials]
        if reward is None:
            scores = [self.sample.total(trial.scores) for trial in trials]
        else:
            scores = [trial.scores[list(self.sample.weights).index(reward)] for trial in trials]
        return Tally(len(trials), results.count(1), results.count(-1), spread_of(scores)["mean"])

    def _result(self, trial: Trial, real: Sequence[Scores], reward: str | None) -> int:
        """1 for a win, -1 for a loss, and 0 for a draw.

        An empty answer wins if none is better and some are worse. The others are made from the group's best completion,
        so they must beat it.
        """
        rows = [*real, trial.scores]
        if reward is not None:
            column = list(self.sample.weights).index(reward)
            rows = [[score if index == column else None for index, score in enumerate(row)] for row in rows]
        elif self.end.normalizes_each:
            rows = _normalized(rows)
        *totals, made_up = map(self.sample.total, rows)
        given = [total for total in totals if total is not None and math.isfinite(total)]
        if made_up is None or not given:
            return 0
        tolerance = _ROUNDING * max(1.0, *map(abs, given))
        if trial.kind != "empty":
            return (made_up > max(given) + tolerance) - (made_up < max(given) - tolerance)
        is_best = made_up >= max(given) - tolerance and made_up > min(given) + tolerance
        return is_best - (made_up < sum(given) / len(given) - tolerance)


def _normalized(rows: Sequence[Scores]) -> list[Scores]:
    columns = [spread_of(column) for column in zip(*rows, strict=True)]
    scales = [(column["mean"] or 0.0, (column["std"] or 0.0) + _STD_FLOOR) for column in columns]
    return [
        [None if score is None else (score - mean) / std for score, (mean, std) in zip(row, scales, strict=True)]
        for row in rows
    ]
