"""Counting, for each step, the rows that came from each dataset of a mixture."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.record.events import Mixture, MixtureCounts
from expspec.runtime.compat.grpo import is_grpo, on_rewards
from expspec.runtime.compat.trainer import carry_column
from expspec.runtime.compat.types import Arguments, Control, State, Trainer
from expspec.runtime.job import Build, Feature
from expspec.runtime.setup.data import PART
from expspec.runtime.writer import RankWriter


class MixtureCounter(Feature[Trainer]):
    def configure(self, build: Build) -> None:
        assert build.parts is not None, "the data comes first"
        self.parts = build.parts

    def attach(self, trainer: Trainer) -> None:
        parts = self.parts
        if len(parts.rows) == 1 and parts.kept == parts.rows:
            return
        # A batch that is packed, or split across devices, no longer says which rows it holds.
        counted = PART in trainer.train_dataset.column_names and trainer.get_sp_size() == 1
        usable = parts.in_epoch
        if counted:
            trainer.add_callback(_StepCounts(trainer, self.job.writer, len(parts.rows)))
            left = Counter(trainer.train_dataset[PART][:])
            usable = [left[index] for index in range(len(parts.rows))]
        self.job.writer.write(Mixture(**asdict(parts), usable=usable, counted=counted))


class _StepCounts(TrainerCallback):
    def __init__(self, trainer: Trainer, writer: RankWriter, parts: int) -> None:
        self.trainer, self.writer = trainer, writer
        self._rows = [0] * parts
        if is_grpo(trainer):
            on_rewards(trainer, lambda _, rows: self._count(row[PART] for row in rows))
        else:  # the indices travel in each batch, since the data loader runs ahead, possibly in other processes
            trainer.data_collator = _CollatorWithParts(trainer.data_collator)
            carry_column(trainer, PART, self._count)

    def on_step_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        rows = [sum(counts) for counts in zip(*gather_object([self._rows]), strict=True)]
        self._rows = [0] * len(rows)
        if any(rows):
            self.writer.write(MixtureCounts(step=state.global_step, sequences=rows))

    def _count(self, parts: Iterable[int]) -> None:
        for part in parts if self.trainer.model.training else ():
            self._rows[part] += 1


@dataclass
class _CollatorWithParts:
    collator: Callable[[list[dict[str, Any]]], Any]

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        batch = self.collator(rows)
        if PART in rows[0]:  # held-out rows have none
            batch[PART] = [row[PART] for row in rows]
        return batch
