"""The memory estimate for the arms of specs/evogame, beside the peaks that their authors published.

    python benchmarks/memory_evogame.py

`benchmarks/memory.py` prints this too, and keeps it out of its median: the runs used ms-swift 4.5.2, and neither its
loss, nor the ZeRO stage, nor the measure of the peak was published. So each arm is estimated twice: as expspec would
run it, with TRL's fused head, and with the full logits that a framework without such a head keeps.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from expspec.plan.hardware.gpus import GIB
from expspec.plan.hardware.memory import estimate
from expspec.plan.hardware.workload import models_of, workload_of
from expspec.plan.validation import validate
from expspec.spec.loader import load

SPECS = Path(__file__).resolve().parents[1] / "specs" / "evogame"
PUBLISHED_GIB = {"s1-split": 50.3, "s1-baseline": 74.2, "s2-gen-plan": 74.0, "s3-gen-plan-repair": 74.3}
"""The peaks in the authors' second-round table, on four H100s."""


@dataclass
class Arm:
    name: str
    tokens: int
    published: float
    fused_head: float
    full_logits: float
    certain: float


def arms():
    for name, published in PUBLISHED_GIB.items():
        context, _ = validate(load(SPECS / f"{name}.yaml"), offline=True)
        work = workload_of(context.spec, context.inputs, models_of(context.inputs), context.batch)
        fused, full = estimate(work), estimate(replace(work, full_logits=True))
        yield Arm(name, work.length, published, fused.peak / GIB, full.peak / GIB, fused.certain / GIB)


def main():
    print(f"{'EvoGame, GiB on each GPU':26}{'tokens':>8}{'published':>11}{'estimate':>15}{'with full logits':>18}")
    for arm in arms():
        fused, full = (f"{size:.1f} {size / arm.published - 1:+5.0%}" for size in (arm.fused_head, arm.full_logits))
        print(f"{arm.name:26}{arm.tokens:8,}{arm.published:11.1f}{fused:>15}{full:>18}")


if __name__ == "__main__":
    main()
