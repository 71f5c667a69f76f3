"""What a smoke test changes in the trainer: a reward with signal, few and short rows, and a stop after one step."""

import heapq
import zlib
from typing import Any

from transformers import TrainerCallback

from expspec.plan.smoke import HELD_OUT_ROWS
from expspec.record.names import STOP_REQUEST
from expspec.runtime.compat.cpu_scoring import score_only_labelled_tokens
from expspec.runtime.compat.types import Arguments, Control, State, Trainer
from expspec.runtime.job import Build, Feature, Job
from expspec.sources.rows import Row

_LONG_ROW_TOKENS = 128
_ROWS_LOOKED_AT = 2000


def smoke_noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs between any completions, so that the steps move the weights whatever the others say."""
    return [zlib.crc32(repr((index, ids)).encode()) / 2**32 for index, ids in enumerate(completion_ids)]


def held_out_rows(job: Job, rows: list[Row]) -> list[Row]:
    """The held-out rows to score: all of them, or in a smoke test the few shortest."""
    if job.plan.purpose != "smoke":
        return rows
    return heapq.nsmallest(max(HELD_OUT_ROWS, job.plan.batch.replicas), rows, key=lambda row: len(str(row)))


class Smoke(Feature[Trainer]):
    def applies(self) -> bool:
        return self.job.plan.purpose == "smoke"

    def configure(self, build: Build) -> None:
        if self.spec.target.device == "cpu":
            score_only_labelled_tokens()
        if self.spec.grpo:
            build.keywords["reward_funcs"] = [*build.keywords["reward_funcs"], smoke_noise]
            build.arguments["reward_weights"] = [*build.arguments["reward_weights"], 1.0]
        if (rows := build.keywords.get("eval_dataset")) is not None:
            count = max(HELD_OUT_ROWS, self.job.plan.batch.size)
            build.keywords["eval_dataset"] = rows.select(range(min(count, len(rows))))

    def attach(self, trainer: Trainer) -> None:
        if self.spec.target.device == "cpu" and "input_ids" in getattr(trainer.train_dataset, "column_names", ()):
            trainer.train_dataset = _short_rows(trainer.train_dataset, 2 * self.job.plan.batch.size)
        if not self.job.resume_from:
            trainer.add_callback(_StopAfterOneStep(self.job))


def _short_rows(dataset: Any, needed: int) -> Any:
    """All rows are tokenized by now. Long ones would cost a CPU minutes, and show nothing more."""
    first = dataset.select(range(min(len(dataset), _ROWS_LOOKED_AT))).with_format("arrow")
    lengths = first["input_ids"][:].combine_chunks().value_lengths().to_pylist()
    limit = max(_LONG_ROW_TOKENS, *sorted(lengths)[:needed])
    return (
        dataset.select([n for n, length in enumerate(lengths) if length <= limit]) if max(lengths) > limit else dataset
    )


class _StopAfterOneStep(TrainerCallback):
    """Saves and stops as a request does. It comes after `Checkpoints`, which has seen any real request."""

    def __init__(self, job: Job) -> None:
        self.job, self.is_own_stop = job, False

    def on_step_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        if not control.should_training_stop:
            self.is_own_stop = self.job.checkpoints.paused = control.should_save = control.should_training_stop = True

    def on_save(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        if self.is_own_stop and self.job.writer.is_main:
            (self.job.run_dir / STOP_REQUEST).unlink(missing_ok=True)
