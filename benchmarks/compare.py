"""How often `expspec compare` ranks arms that do not differ, and how often it finds one that does.

    python benchmarks/compare.py [--studies 2000]

Every study is simulated with a fixed seed. A score is an item's difficulty, plus a run's luck, plus noise.
"""

import argparse
import random
from dataclasses import dataclass

from expspec.features.evaluation.scores import Item
from expspec.study.ranking import rank


@dataclass(frozen=True)
class Design:
    """`seeds` has the number of runs of each arm, and `luck` is the standard deviation between them."""

    name: str
    seeds: tuple[int, ...]
    items: int
    luck: float = 0.0
    last_luck: float | None = None
    binary: bool = False
    group_size: int = 1
    broken: float = 0.0
    """The chance that an item scores 0 whatever the model, as a game does that fails to start."""


DESIGNS = (
    Design("2 arms, 1 seed, 40 items", (1, 1), 40),
    Design("4 arms, 1 seed, 4 items, some broken", (1, 1, 1, 1), 4, broken=0.15),
    Design("2 arms, 1 seed, 8 right-or-wrong items", (1, 1), 8, binary=True),
    Design("2 arms, 1 seed, 193 right-or-wrong items", (1, 1), 193, binary=True),
    Design("2 arms, 1 seed, 60 items in 6 groups", (1, 1), 60, group_size=10),
    Design("2 arms, 3 seeds that differ, 100 items", (3, 3), 100, luck=0.05),
    Design("4 arms, 2 seeds that differ, 30 items", (2, 2, 2, 2), 30, luck=0.05),
    Design("3 arms, 3 seeds, one arm 4 times as noisy", (3, 3, 3), 30, luck=0.02, last_luck=0.08),
    Design("3 arms, one with a second seed, 100 items", (2, 1, 1), 100, luck=0.05),
)


def simulate(design: Design, effect: float, generator: random.Random) -> dict[str, list[list[Item]]]:
    """The scores of one study, in which the first arm is better by `effect`."""
    difficulty = [generator.uniform(0.2, 0.6) for _ in range(design.items)]
    arms = {}
    for arm, seeds in enumerate(design.seeds):
        runs, luck = [], design.last_luck if design.last_luck and arm == len(design.seeds) - 1 else design.luck
        for _ in range(seeds):
            level = generator.gauss(effect if arm == 0 else 0, luck)
            groups = range(design.items // design.group_size)
            shared = [generator.gauss(0, 0.1) if design.group_size > 1 else 0 for _ in groups]
            items = []
            for item in range(design.items):
                group = item // design.group_size
                mean = difficulty[item] + level + shared[group]
                score = float(generator.random() < mean) if design.binary else generator.gauss(mean, 0.1)
                items.append(Item(str(item), 0.0 if generator.random() < design.broken else score, group=str(group)))
            runs.append(items)
        arms[f"arm-{arm}"] = runs
    return arms


def rates(design: Design, effect: float, studies: int) -> tuple[float, float]:
    """The share of studies in which any pair is resolved, and that in which the first arm wins."""
    generator = random.Random(0)
    rankings = [rank(simulate(design, effect, generator)) for _ in range(studies)]
    claims = sum(any(pair.resolved for pair in ranking.pairs) for ranking in rankings)
    return claims / studies, sum(ranking.winner == "arm-0" for ranking in rankings) / studies


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    studies = parser.parse_args().studies
    print("| design | no effect: any pair resolved | +0.3: the winner found |\n|---|---|---|")
    for design in DESIGNS:
        print(f"| {design.name} | {rates(design, 0, studies)[0]:.1%} | {rates(design, 0.3, studies // 4)[1]:.0%} |")
