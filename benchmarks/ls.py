"""`expspec ls` over many runs, beside reading the same records whole, as `verify` does.

    python benchmarks/ls.py [--runs 200] [--steps 1000]

Each run has the start of a stored record, and GRPO steps with ten metrics. The figures are CPU seconds in one process.
"""

import argparse
import tempfile
import time
from pathlib import Path

from expspec.bundle.listing import list_runs
from expspec.record.events import Step
from expspec.record.reader import read_record
from expspec.record.writer import RecordWriter

STORED = Path(__file__).resolve().parents[1] / "tests/fixtures/format-1/run/record.jsonl"


def make_runs(folder, runs, steps):
    text = STORED.read_text()
    (folder / "record.jsonl").write_text(text[: text.index('{"event":"step"')])
    writer, metrics = RecordWriter(folder), {f"rewards/reward_{index}/mean": 1 / 3 for index in range(10)}
    for step in range(1, steps + 1):
        counts = {"applied": True, "effective": step % 7 > 0, "moved": True, "signal": 900, "tokens": 1000}
        writer.write(Step(step=step, **counts, learning_rate=1e-6, grad_norm=2 / 3, loss=1 / 7, metrics=metrics))
    writer.close()
    for number in range(runs):
        (folder / f"runs/run-{number}").mkdir(parents=True)
        (folder / f"runs/run-{number}/record.jsonl").hardlink_to(writer.path)
    return folder / "runs"


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = make_runs(Path(scratch), options.runs, options.steps)
        listed, listing = timed(lambda: [run.updates for run in list_runs(folder)])
        read, reading = timed(lambda: [read_record(run).updates for run in folder.iterdir()])
    assert listed == read
    print(f"{options.runs} runs of {options.steps} steps: ls {listing:.2f} s, whole records {reading:.2f} s")
    print(f"ratio {listing / reading:.2f}")


if __name__ == "__main__":
    main()
