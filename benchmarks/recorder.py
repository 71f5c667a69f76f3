"""What the recorder adds to a training step of SmolLM2-135M, in time and in memory.

    python benchmarks/recorder.py [--steps 6] [--tokens 64] [--model REPO_OR_DIR | --random LAYERS]

All weights are trained, in fp32, on a small batch: the case in which the recorder's share is largest. Its hooks and
listeners are timed inside the same steps that they are compared with, in CPU seconds. "Checksums" forces the path
that it takes when few weights move, in which it reads every weight. The health rules cost most on a long GRPO run, so
they are timed on the made-up metrics of one, with five rewards.

On a GPU the clock is the wall's, and waits for the GPU before each reading. That leaves out any overlap of host and GPU
that the recorder prevents.
"""

import argparse
import functools
import random
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl

from expspec.record.series import RewardStats, Series, SeriesStep
from expspec.runtime import ExpspecCallback
from expspec.runtime import weight_probe as movement
from expspec.runtime.hooks import StepHooks
from expspec.verify.health.live import HealthMonitor

TOKENIZER = Path(__file__).parents[1] / "specs" / "mini" / "models" / "text"
spent = {"recorder": 0.0}


def now() -> float:
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def save_random_model(folder: Path, layers: int) -> str:
    """A model of SmolLM2-135M's width, which needs no download. That one has 30 layers."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=49152, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return str(folder)


def timed(owner: type, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments, **keywords):
        start = now()
        result = original(*arguments, **keywords)
        spent["recorder"] += now() - start
        return result

    setattr(owner, name, wrapped)


class Clock(transformers.TrainerCallback):
    """Notes both totals as each step ends. Halfway through, it turns the checksums on."""

    def __init__(self, half: int) -> None:
        self.half, self.marks = half, []

    def on_step_end(self, args, state, control, **_):
        self.marks.append((now(), spent["recorder"]))
        if state.global_step == self.half + 1:
            movement.PLENTY = 2**62


def health_seconds(steps: int) -> float:
    """The CPU time that the health rules take, per step of a run of this length."""
    draw = random.Random(0).random
    fields = ("loss", "grad_norm", "reward", "reward_std", "flat_groups", "truncated", "length", "kl", "entropy")
    fields += ("logprob_gap", "importance_ratio", "copied_groups", "same_answer", "answer_id")
    entries = [
        SeriesStep(step, learning_rate=1e-6, effective=True, **{name: draw() for name in fields})._replace(
            rewards={name: RewardStats(draw(), draw()) for name in "abcde"}
        )
        for step in range(1, steps + 1)
    ]
    monitor, start = HealthMonitor(Series(Path(), (), 0, is_record=True)), time.process_time()
    for entry in entries:
        monitor.see(entry)
    return (time.process_time() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=6, help="for each of the two paths")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random", type=int, metavar="LAYERS", help="use a random model with so many layers")
    parser.add_argument("--tokens", type=int, default=64, help="in each of the four sequences of a step")
    options = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    for owner, names in {
        ExpspecCallback: ("on_step_begin", "on_step_end"),
        StepHooks: ("_on_pass", "_on_loss"),
    }.items():
        for name in names:
            timed(owner, name)
    rows = [{"text": " ".join(f"{n} plus {k} is {n + k}." for k in range(options.tokens // 4))} for n in range(256)]
    with tempfile.TemporaryDirectory() as folder:
        cpu = not torch.cuda.is_available()
        settings = {"per_device_train_batch_size": 4, "max_length": options.tokens, "activation_checkpointing": False}
        quiet = {"save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
        args = trl.SFTConfig(folder, max_steps=2 * options.steps + 1, use_cpu=cpu, bf16=False, **settings, **quiet)
        args.model_init_kwargs = {"device_map": None}
        model = save_random_model(Path(folder, "base"), options.random) if options.random else options.model
        trainer = trl.SFTTrainer(model, args, train_dataset=datasets.Dataset.from_list(rows))
        trainer.remove_callback(transformers.PrinterCallback)
        recorder, clock = ExpspecCallback(trainer), Clock(options.steps)
        trainer.add_callback(recorder)
        trainer.add_callback(clock)
        trainer.train()
    for name, first in (("usual path", 0), ("checksums", options.steps)):
        whole, own = (
            end - start for start, end in zip(clock.marks[first], clock.marks[first + options.steps], strict=True)
        )
        step = (whole - own) / options.steps
        print(f"{name:<11} {own / options.steps * 1e3:6.1f} ms on a step of {step:.3f} s: {own / (whole - own):.2%}")
    for steps in (500, 5_000):
        health = health_seconds(steps)
        print(f"health      {health * 1e3:6.1f} ms for each of {steps:,} steps: {health / step:.2%}")
    kept = sum(tensor.nbytes for tensor in (recorder._probe._sample, *recorder._probe._sums))
    weights = sum(tensor.nbytes for tensor in recorder.engine.weights())
    print(f"memory      {kept / 1e6:6.2f} MB beside {weights / 1e6:.0f} MB of weights: {kept / weights:.2%}")


if __name__ == "__main__":
    main()
