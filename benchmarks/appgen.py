"""Does the AppGen twin learn? Runs specs/mini/appgen.yaml under several seeds, and compares held-out success.

python benchmarks/appgen.py [--seeds 0 1 2] [--keep FOLDER]

It exits with 1 unless every run verifies and its last interval lies wholly above that of step 0.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from expspec.record.reader import read_record

TWIN = Path(__file__).resolve().parents[1] / "specs" / "mini" / "appgen.yaml"


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(seed, work):
    """Print the seed's line, and say whether it learnt."""
    spec, folder = work / f"seed-{seed}.yaml", work / f"seed-{seed}"
    spec.write_text(f"extends: {json.dumps(str(TWIN))}\nseed: {seed}\n")
    command, before = [sys.executable, "-m", "expspec", "run", spec, "--run-dir", folder, "--json"], cpu_seconds()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        print(f"{seed:>4}  failed: {json.loads(result.stdout)['summary'] if result.stdout else result.stderr}")
        return False
    scores, updates = read_record(folder).events("evaluation"), json.loads(result.stdout)["updates"]
    course = "  ".join(f"{score['step']}: {score['mean']:.3f}" for score in scores)
    first, last = (f"[{score['low']:.3f}, {score['high']:.3f}]" for score in (scores[0], scores[-1]))
    print(
        f"{seed:>4}  {course}  {first} to {last}  {updates['effective']} effective  {cpu_seconds() - before:.0f} CPU s"
    )
    return scores[-1]["low"] > scores[0]["high"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="write the runs to this new folder")
    arguments = parser.parse_args()
    if arguments.keep:
        arguments.keep.mkdir(parents=True)
    print("seed  held-out success by step, and its 95% interval at the first and the last")
    with tempfile.TemporaryDirectory() as work:
        learnt = [run(seed, arguments.keep or Path(work)) for seed in arguments.seeds]
    return 0 if all(learnt) else 1


if __name__ == "__main__":
    sys.exit(main())
