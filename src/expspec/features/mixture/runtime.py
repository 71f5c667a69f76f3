"""Counting, step by step, the rows that each part of a mixture gave."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.record.events import MixtureCounts
from expspec.runtime.journal import Journal
from expspec.runtime.wrapping import listen

PART = "expspec_part"
"""The column, in a mixture, with the number of the part that a row came from."""


class PartCounter(TrainerCallback):
    """`counts` is False where a batch no longer says what its rows were: packed, or split over devices."""

    def __init__(self, trainer: Any, journal: Journal, parts: int) -> None:
        self.trainer, self.journal = trainer, journal
        self.counts = PART in trainer.train_dataset.column_names and trainer.get_sp_size() == 1
        self._rows = [0] * parts
        if not self.counts:
            return
        trainer.add_callback(self)
        if hasattr(trainer, "_calculate_rewards"):
            listen(trainer, "_calculate_rewards", lambda _, rows, *__: self._count(row[PART] for row in rows))
        else:
            self._follow_batches()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        rows = [sum(counts) for counts in zip(*gather_object([self._rows]), strict=True)]
        self._rows = [0] * len(rows)
        if any(rows):
            self.journal.write(MixtureCounts(step=state.global_step, sequences=rows))

    def _count(self, parts: Iterable[int]) -> None:
        for part in parts if self.trainer.model.training else ():
            self._rows[part] += 1

    def _follow_batches(self) -> None:
        """The numbers travel inside each batch, since the loader runs ahead of the step, perhaps in other processes."""
        trainer, prepare = self.trainer, self.trainer._prepare_inputs
        trainer._set_signature_columns_if_needed()
        trainer._signature_columns = [*trainer._signature_columns, PART]
        trainer.data_collator = _Labelling(trainer.data_collator)

        def without_parts(batch: Any) -> Any:
            self._count(batch.pop(PART, ()))
            return prepare(batch)

        trainer._prepare_inputs = without_parts


@dataclass
class _Labelling:
    collator: Callable[[list[dict[str, Any]]], Any]

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        batch = self.collator(rows)
        if PART in rows[0]:  # held-out rows have none
            batch[PART] = [row[PART] for row in rows]
        return batch
