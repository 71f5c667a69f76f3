"""`expspec audit --log-only` on logs of 100,000 and of a million entries: the cost must grow no faster than the log.

python benchmarks/logs.py [--entries 1000000]
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from audit import cost_of


def lines(entries):
    noise = random.Random(0).random
    for step in range(1, entries + 1):
        entry = {"step": step, "epoch": step / entries, "loss": noise() - 0.5, "grad_norm": 0.5 + noise()}
        entry |= {"learning_rate": 1e-6, "reward": noise(), "reward_std": 0.1 + noise(), "frac_reward_zero_std": 0.25}
        yield json.dumps(entry)


def write_state(path, entries):
    with path.open("w") as file:
        file.write(f'{{\n"global_step": {entries}, "max_steps": {entries}, "log_history": [\n')
        file.writelines(f"{',' if index else ''}{line}\n" for index, line in enumerate(lines(entries)))
        file.write("]}")


def write_lines(path, entries):
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in lines(entries))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--entries", type=int, default=1_000_000)
    most, linear = parser.parse_args().entries, True
    with tempfile.TemporaryDirectory() as work:
        for name, write in (("trainer_state.json", write_state), ("logging.jsonl", write_lines)):
            path, costs = Path(work) / name, []
            for entries in (10, most // 10, most):
                write(path, entries)
                cost = cost_of([sys.executable, "-m", "expspec", "audit", path, "--log-only", "--json"])
                assert json.loads(cost.output)["updates"]["effective"] == entries
                print(f"{name:18} {entries:>9,} entries {path.stat().st_size / 1e6:5.0f} MB of file {cost}")
                costs.append(cost.cpu)
            ratio = (costs[2] - costs[0]) / (costs[1] - costs[0])
            print(f"Ten times the entries cost {ratio:.1f} times the CPU, without start-up.\n")
            linear = linear and ratio < 15
    sys.exit(0 if linear else 1)


if __name__ == "__main__":
    main()
