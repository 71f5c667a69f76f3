"""Sampling the task of each GRPO group. The draws depend only on the seed and on earlier outcomes."""

import math
import random
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import closest, join_words
from expspec.spec.sampling import Sampling

CATEGORIES_MATCH = Rule(
    "prior-covers-categories",
    reason="A category that the prior misspells would never be drawn, and one without rows cannot get its share.",
    fix="Give every category of the data a weight in `data.sampling.prior`; 0 leaves one out.",
)
FOLLOWS_PRIOR = Rule(
    "sampling-follows-contract",
    reason="The sampled tasks are tested against `data.sampling`. A correct sampler fails this test in fewer than one"
    " run in a million.",
    fix="Launch the run again, with a trainer that does not replace or reorder the rows that it is given.",
)

RECENT_GROUPS = 32
NO_CATEGORY = "all"
How = Literal["fresh", "replay", "ucb"]


def target_shares(settings: Sampling, categories: Collection[str]) -> dict[str, float]:
    weights = dict(settings.prior) or dict.fromkeys(categories, 1.0)
    scaled = {str(name): weight / max(weights.values()) for name, weight in sorted(weights.items())}
    return {name: weight / sum(scaled.values()) for name, weight in scaled.items()}


def category_problems(settings: Sampling, categories: Collection[str]) -> Iterator[Finding]:
    prior, field = settings.prior, "data.sampling.prior"
    unlisted = sorted(name for name in categories if prior and name not in prior)
    if empty := [name for name, weight in prior.items() if weight and name not in categories]:
        match = closest(empty[0], unlisted)
        fix = f"Did you mean `{match}`?" if match else f"The data has {join_words(sorted(categories), 'and')}."
        yield CATEGORIES_MATCH.fail(f"No task is in the category {join_words(empty)}.", fix=fix, field=field)
    elif unlisted:
        yield CATEGORIES_MATCH.fail(f"The prior has no weight for {join_words(unlisted, 'and')}.", field=field)


@dataclass(frozen=True)
class Draw:
    """One sampled task, by row number. `replay_chance` is the replay probability at the time of the draw."""

    task: int
    how: How
    replay_chance: float


@dataclass(slots=True)
class _Node:
    """A node of the tree of categories and tasks. `wins` counts the scored groups whose rewards differed."""

    task: int | None = None
    children: list["_Node"] = field(default_factory=list)
    untried: list["_Node"] = field(default_factory=list)
    drawn: int = 0
    scored: int = 0
    wins: int = 0

    def bound(self, siblings_drawn: int, exploration: float) -> float:
        mean = self.wins / self.scored if self.scored else 1.0
        return mean + exploration * math.sqrt(math.log(siblings_drawn) / self.drawn)


class TaskSampler:
    """Samples tasks by prior, replay and UCB. `labels` has each task's values in the columns of `settings.by`."""

    def __init__(self, settings: Sampling, labels: Sequence[tuple[str, ...]], seed: int) -> None:
        self.settings, self.seed, self.draws = settings, seed, 0
        self._labels = [names or (NO_CATEGORY,) for names in labels]
        self._nodes: dict[tuple[str, ...], _Node] = {}
        self._leaves = [self._add(task, names) for task, names in enumerate(self._labels)]
        self.shares = target_shares(settings, [names[0] for names in self._nodes if len(names) == 1])
        self._replayable: dict[str, dict[int, None]] = {name: {} for name in self.shares}
        self._recent_signal: deque[bool] = deque(maxlen=RECENT_GROUPS)

    def draw(self) -> Draw:
        generator = random.Random(f"task {self.seed} {self.draws}")
        self.draws += 1
        category = self._category(generator.random())
        replayable = self._replayable[category]
        chance = self._replay_probability() if replayable else 0.0
        how: How = "replay" if generator.random() < chance else "ucb" if self.settings.ucb else "fresh"
        if how == "replay":
            task = list(replayable)[_below(len(replayable), generator)]
        else:
            node = self._nodes[(category,)]
            while node.task is None:
                node = self._best(node, generator) if how == "ucb" else _any(node.children, generator)
            task = node.task
        for node in self._path(task):
            node.drawn += 1
        return Draw(task, how, chance)

    def tell(self, draw: Draw, signal: bool) -> None:
        """Record the outcome of a draw: whether the rewards of its group differed."""
        for node in self._path(draw.task):
            node.scored += 1
            node.wins += signal
        replayable = self._replayable[self._labels[draw.task][0]]
        if signal:
            replayable[draw.task] = None
        else:
            replayable.pop(draw.task, None)
        if draw.how != "replay":
            self._recent_signal.append(signal)

    def _add(self, task: int, names: tuple[str, ...]) -> _Node:
        leaf = child = _Node(task)
        for depth in range(len(names), 0, -1):
            known = names[:depth] in self._nodes
            parent = self._nodes.setdefault(names[:depth], _Node())
            parent.children.append(child)
            parent.untried.append(child)
            if known:
                break
            child = parent
        return leaf

    def _path(self, task: int) -> list[_Node]:
        names = self._labels[task]
        return [*(self._nodes[names[: depth + 1]] for depth in range(len(names))), self._leaves[task]]

    def _category(self, point: float) -> str:
        possible = [name for name, share in self.shares.items() if share]
        for name in possible:
            point -= self.shares[name]
            if point < 0:
                return name
        return possible[-1]

    def _replay_probability(self) -> float:
        if not self.settings.adaptive_replay:
            return self.settings.replay_probability
        return self.settings.replay_probability * self._recent_signal.count(False) / len(self._recent_signal)

    def _best(self, node: _Node, generator: random.Random) -> _Node:
        """Choose a child by UCB. Draws count before their outcome is known, so a rollout is spread over tasks."""
        if node.untried:
            return node.untried.pop(_below(len(node.untried), generator))
        bounds = [child.bound(node.drawn, self.settings.ucb_exploration) for child in node.children]
        highest = max(bounds)
        return _any([child for child, bound in zip(node.children, bounds, strict=True) if bound == highest], generator)


def _below(size: int, generator: random.Random) -> int:
    return int(generator.random() * size)


def _any(nodes: Sequence[_Node], generator: random.Random) -> _Node:
    return nodes[_below(len(nodes), generator)]
