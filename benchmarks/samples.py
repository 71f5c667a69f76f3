"""What keeping rollout samples adds to GRPO on SmolLM2-135M.

    python benchmarks/samples.py [--steps 3] [--model REPO_OR_DIR]

Every rollout is kept, which is the worst case: a long run keeps few. The time is wall time, so that the writes count,
and is taken inside the same steps that it is compared with.
"""

import argparse
import tempfile
import time
from pathlib import Path

import datasets
import torch
import trl

from expspec.record.samples import SampleFile
from expspec.runtime.setup.samples import SampleKeeper
from expspec.runtime.writer import RankWriter


class TimedKeeper(SampleKeeper):
    spent = 0.0

    def _on_rollout(self, rollout):
        start = time.perf_counter()
        super()._on_rollout(rollout)
        self.spent += time.perf_counter() - start


def short(completions, **_):
    return [-len(completion) / 100 for completion in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    rows = datasets.Dataset.from_list([{"prompt": f"{n} plus 7 is"} for n in range(64)])
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 16}
        quiet = {"save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
        cpu = not torch.cuda.is_available()
        args = trl.GRPOConfig(folder, max_steps=options.steps, use_cpu=cpu, bf16=False, **sizes, **quiet)
        trainer = trl.GRPOTrainer(options.model, short, args, rows)
        keeper = TimedKeeper(trainer, SampleFile(Path(folder), options.steps + 1, 1), RankWriter(Path(folder)))
        trainer.add_callback(keeper)
        rest = trainer.train().metrics["train_runtime"] - keeper.spent
    own, step = keeper.spent / options.steps, rest / options.steps
    print(f"{own * 1e3:.1f} ms on a step of {step:.2f} s: {own / step:.3%}")


if __name__ == "__main__":
    main()
