"""The whole `expspec audit` command beside `cat` and the usual torch script, on two synthetic bf16 models.

    python benchmarks/audit.py [--gb 1.5] [--changed 0.02] [--scale 10] [--tensors 50000] [--work DIR]

A pair of --tensors tiny tensors measures the cost per tensor, beside a script that only parses the two models' headers
and prints one of them. With --tensors-only, nothing else is measured.

With --scale, the audit also runs on a pair that many times the size; 10 needs 30 GB of disk. Each figure is the best
of --repeat runs. Exits with 1 if a count is not exact or a target is missed.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
COUNTS = ("tensors", "elements", "changed_tensors", "changed_elements", "max_abs", "nonfinite")
HEADERS_ONLY = """
import json, pathlib, sys
for side in ("base", "ckpt"):
    tensors = {}
    for path in pathlib.Path(sys.argv[1], side).glob("*.safetensors"):
        with path.open("rb") as file:
            tensors |= json.loads(file.read(int.from_bytes(file.read(8), "little")))
print(json.dumps(tensors, indent=2))
"""


@dataclass(order=True)
class Cost:
    cpu: float
    wall: float
    megabytes: float
    output: str

    def __str__(self):
        return f"{self.cpu:6.2f} s CPU {self.wall:6.2f} s wall {self.megabytes:6.0f} MB"


def cost_of(command, repeat=1, keep_output=True):
    costs = []
    for _ in range(repeat):
        with tempfile.TemporaryFile("w+") as output:
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=output if keep_output else subprocess.DEVNULL)
            usage = os.wait4(process.pid, 0)[2]
            wall = time.perf_counter() - start
            output.seek(0)
            costs.append(Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss * 1024 / 1e6, output.read()))
    return min(costs)


def make_pair(folder, gb, changed, *options):
    command = [sys.executable, HERE / "audit_pair.py", folder, "--gb", str(gb), "--changed", str(changed), *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder


def audit(pair, repeat, megabytes=150):
    """The cost, and whether the figures are right."""
    command = [sys.executable, "-m", "expspec", "audit", pair / "ckpt", "--base", pair / "base", "--json"]
    cost = cost_of(command, repeat)
    found, truth = json.loads(cost.output)["weights"], json.loads((pair / "truth.json").read_text())
    exact = all(found[key] == truth[key] for key in COUNTS)
    error = abs(found["l2"] - truth["l2"]) / (truth["l2"] or 1)
    print(f"expspec audit {cost}  counts {'exact' if exact else 'WRONG'}, L2 off by {error:.1e}")
    return cost, exact and error < 1e-5 and cost.megabytes < megabytes


def cat(pair, repeat):
    cost = cost_of(["cat", *sorted(pair.glob("*/*.safetensors"))], repeat, keep_output=False)
    print(f"cat           {cost}")
    return cost


def many_tensors(args):
    with tempfile.TemporaryDirectory(dir=args.work) as work:
        pair = make_pair(Path(work), args.gb, args.changed, "--tensors", str(args.tensors))
        print(f"Two models of {args.tensors:,} tiny tensors")
        floor = cost_of([sys.executable, "-c", HEADERS_ONLY, pair], args.repeat, keep_output=False)
        print(f"headers only  {floor}")
        ours, right = audit(pair, args.repeat, megabytes=math.inf)
        print(f"{ours.cpu / floor.cpu:.1f} times the CPU of parsing and printing the headers", end="\n\n")
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gb", type=float, default=1.5)
    parser.add_argument("--changed", type=float, default=0.02)
    parser.add_argument("--scale", type=float)
    parser.add_argument("--tensors", type=int, default=50_000)
    parser.add_argument("--tensors-only", action="store_true")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--work", type=Path, help="where the pairs are written and then removed")
    args = parser.parse_args()

    tiny_right = many_tensors(args)
    if args.tensors_only:
        sys.exit(0 if tiny_right else 1)
    with tempfile.TemporaryDirectory(dir=args.work) as work:
        idle = make_pair(Path(work) / "idle", 0.001, args.changed)
        print("Start-up (two 1 MB models)")
        start, good = audit(idle, args.repeat)
        pair = make_pair(Path(work) / "pair", args.gb, args.changed)
        print(f"\nTwo {args.gb:g} GB models, {args.changed:.0%} of elements changed")
        floor = cat(pair, args.repeat)
        torch = cost_of([sys.executable, HERE / "audit_torch.py", pair / "base", pair / "ckpt"], args.repeat)
        print(f"torch script  {torch}")
        ours, right = audit(pair, args.repeat)
        print(f"{torch.cpu / ours.cpu:.1f} times less CPU than torch; {ours.cpu / floor.cpu:.1f} times that of cat")
        print(f"({(ours.cpu - start.cpu) / floor.cpu:.1f} times without start-up)")
        good = good and right and torch.cpu >= 5 * ours.cpu
    if args.scale:
        with tempfile.TemporaryDirectory(dir=args.work) as work:
            pair = make_pair(Path(work), args.gb * args.scale, args.changed)
            print(f"\nTwo {args.gb * args.scale:g} GB models (read from disk where they exceed the page cache)")
            reading = cat(pair, 1)
            large, right = audit(pair, 1)
            print(f"{large.cpu / ours.cpu:.1f} times the CPU, {large.megabytes / ours.megabytes:.2f} times the memory")
            print(f"({(large.cpu - reading.cpu) / (ours.cpu - floor.cpu):.1f} times the CPU beyond that of cat)")
            good = good and right
    sys.exit(0 if good and tiny_right else 1)


if __name__ == "__main__":
    main()
