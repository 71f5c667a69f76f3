"""How often a probe's interval covers the share of groups with signal in a real run's first rollouts.

    python benchmarks/probe.py [--seeds 8]

For rewards of five sparsities, each seed gives one `expspec probe` and one GRPO run of a two-layer Llama, both with
4 rollouts of 16 groups. A third of the prompts never earn the reward. A probe and the run of its own seed share their
prompts and their first rollout, so each probe is also set against the runs of all other seeds, which share nothing.
Jobs are forked from one process that has imported the stack, as in the tests.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.probing import probe
from support.project import Project, make_model, prompts
from support.runs import train

CHANCES = (0.004, 0.015, 0.05, 0.15, 0.5)
REWARD = '''
import zlib


def lucky(completion_ids, ease, chance, **kwargs):
    """1 for a share of all completions that depends on the prompt."""
    return [float(zlib.crc32(bytes(ids)) / 2**32 < chance * own) for ids, own in zip(completion_ids, ease)]
'''
SETTINGS = {
    "grpo.group_size": 4,
    "grpo.prompts_per_rollout": 16,
    "grpo.max_completion_tokens": 4,
    "train.steps": 4,
    "train.learning_rate": 1e-5,
    "target.micro_batch_size": 64,
    "trl.pad_to_multiple_of": None,
}


def measure(project: Project, chance: float, seed: int) -> tuple[list[float], float]:
    """The probe's interval, and the run's share."""
    reward = {"function": "rewards.py:lucky", "args": {"chance": chance}}
    spec = project.spec("grpo", SETTINGS | {"grpo.rewards": [reward], "seed": seed}, name=f"{chance}-{seed}.yaml")
    figures = probe(spec).json["probe"]
    with contextlib.redirect_stderr(io.StringIO()):
        steps = [step.metrics for step in train(spec).record.steps]
    assert figures["first_rollouts"] == len(steps)
    return figures["interval"], sum(s["groups_with_signal"] for s in steps) / sum(s["groups"] for s in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=8)
    seeds = range(parser.parse_args().seeds)
    same, other = [], []
    print("chance  share in the runs  mean width  same seed  other seeds")
    with tempfile.TemporaryDirectory() as folder:
        make_model(Path(folder, "model"))
        project = Project.create(Path(folder, "project"), Path(folder, "model"))
        project.write("rewards.py", REWARD)
        project.rows("prompts.jsonl", [row | {"ease": number % 3} for number, row in enumerate(prompts(1024))])
        for number, chance in enumerate(CHANCES):
            intervals, shares = zip(*(measure(project, chance, 100 * number + seed) for seed in seeds), strict=True)
            covers = {(a, b): intervals[a][0] <= shares[b] <= intervals[a][1] for a in seeds for b in seeds}
            own, rest = ([hit for (a, b), hit in covers.items() if (a == b) == is_same] for is_same in (True, False))
            same, other = same + own, other + rest
            width = sum(high - low for low, high in intervals) / len(seeds)
            counts = f"{f'{sum(own)}/{len(own)}':<9}  {sum(rest)}/{len(rest)}"
            print(f"{chance:<6}  {sum(shares) / len(seeds):<17.1%}  {width:<10.1%}  {counts}", flush=True)
    for name, hits in (("the same seed", same), ("other seeds", other)):
        print(f"Covered with {name}: {sum(hits)} of {len(hits)}, {sum(hits) / max(1, len(hits)):.1%}")


if __name__ == "__main__":
    main()
