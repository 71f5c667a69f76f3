"""Building the dataset: the pinned rows, their images, the system prompt, and the mixture of several sources."""

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import datasets
from datasets import Dataset

from expspec.core.cache import locked
from expspec.plan.mixture import epoch_counts, epoch_order, kept_count, kept_rows, weighted_shares
from expspec.runtime.compat.helpers import end_tokens
from expspec.runtime.compat.sft import SftMixin
from expspec.runtime.compat.types import SftArguments, Trainer
from expspec.runtime.dataset.progress import with_progress
from expspec.runtime.dataset.store import folder_of, stored_dataset
from expspec.runtime.dataset.trainer_rows import for_trainer, has_images, prepared
from expspec.runtime.job import Build, Declared, Feature, Job, PartSizes
from expspec.sources.datasets import training_fields
from expspec.sources.row_store import Located
from expspec.sources.rows import Row
from expspec.sources.turn_weights import without_untrained_turns
from expspec.spec.data import DataSource, RowFunction
from expspec.spec.fields import own_settings

PART = "expspec_part"
"""In a mixture, the column with the index of the dataset that a row came from."""

PROGRESS_FROM_ROWS = 5000


def load_rows(job: Job, field: str) -> list[Row]:
    """All rows of the dataset at this field, in memory, as the trainer gets them.

    If any row has an image, every row has a list of paths or bytes in `images`, which `as_dataset` decodes.
    """
    rows = job.pinned.rows(field)
    return [row for _, _, row in prepared(rows, has_images(rows), _prompt(job), job.spec.method)]


def _prompt(job: Job) -> str | None:
    return job.pinned.text("prompt") if job.spec.prompt else None


class StoredRowsMixin(SftMixin):
    """Tokenizes a stored dataset once for all jobs, and applies the weights of its turns."""

    def __init__(self, *, has_untrained_turns: bool, **keywords: Any) -> None:
        self.has_untrained_turns = has_untrained_turns
        super().__init__(**keywords)

    @contextlib.contextmanager
    def while_tokenizing(self, dataset: Any, args: SftArguments) -> Iterator[None]:
        folder = folder_of(dataset)
        with contextlib.ExitStack() as stack:
            if folder and args.process_index == 0:  # TRL makes the other ranks wait
                stack.enter_context(locked(folder / "tokenizing.lock"))
                if len(dataset) >= PROGRESS_FROM_ROWS:
                    datasets.enable_progress_bars()
                    stack.callback(datasets.disable_progress_bars)
            yield

    def relabeller(self, dataset: Any, processor: Any, args: SftArguments) -> Callable[[Row], Row] | None:
        if not self.has_untrained_turns or "input_ids" in dataset.column_names:
            return None
        return functools.partial(
            without_untrained_turns,
            processor=getattr(processor, "tokenizer", processor),
            template=self.chat_template or processor.chat_template,
            end_tokens=end_tokens(processor),
            assistant_only=args.assistant_only_loss,
        )


class Data(Feature[Trainer]):
    def configure(self, build: Build) -> None:
        parts, seed, fields = self.spec.data.train, self.spec.seed, training_fields(self.spec)
        self._sizes = [self.job.inputs.rows[field] for field in fields]
        kept = [kept_count(part, rows) for part, rows in zip(parts, self._sizes, strict=True)]
        fractions = [part.fraction for part in parts]
        dataset = self._stored(fields, self._training_rows, sum(kept), [fractions, min(fractions) < 1 and seed])
        self._first = dataset[0]
        self._kept = _by_part(dataset)
        if len(parts) > 1 and weighted_shares(parts):
            dataset = dataset.select(epoch_order(kept, epoch_counts(parts, self._sizes), seed))
        self._in_epoch = _by_part(dataset)
        build.keywords["train_dataset"], build.has_images = dataset, "images" in dataset.column_names
        kept, in_epoch = ([counts[index] for index in range(len(parts))] for counts in (self._kept, self._in_epoch))
        build.parts = PartSizes(self._sizes, kept, in_epoch)
        if self.spec.trl.get("eval_strategy", "no") != "no":
            rows = functools.partial(self.job.pinned.stream, "data.eval")
            build.keywords["eval_dataset"] = self._stored(["data.eval"], rows, self.job.inputs.rows["data.eval"])
        if self.spec.sft is not None:
            build.mixins.append(StoredRowsMixin)
            build.keywords["has_untrained_turns"] = bool(self.job.inputs.with_untrained_turns)

    def _training_rows(self) -> Iterator[Located]:
        parts = self.spec.data.train
        for index, (field, part) in enumerate(zip(training_fields(self.spec), parts, strict=True)):
            chosen = None if part.fraction == 1 else set(kept_rows(part, self._sizes[index], self.spec.seed))
            for number, (file, line, row) in enumerate(self.job.pinned.stream(field)):
                if chosen is None or number in chosen:
                    yield file, line, row | {PART: index} if len(parts) > 1 else row

    def _stored(
        self, fields: list[str], rows: Callable[[], Iterator[Located]], count: int, choice: Any = ()
    ) -> Dataset:
        """The dataset of these fields, from the cache if it is there. `choice` decides which of their rows it has."""
        job, spec, prompt = self.job, self.spec, _prompt(self.job)
        may_have_images = not set(fields).isdisjoint(job.inputs.with_images)

        def trainer_rows() -> Iterator[Row]:
            images = may_have_images and has_images(rows())
            located = iter(with_progress(rows(), "Preparing the data", count))
            return for_trainer(prepared(located, images, prompt, spec.method), spec)

        what = [[self._content(field) for field in fields], choice, prompt, spec.method]
        if may_have_images:  # the rows name each image, and their own place, by path
            what += [job.inputs.files, job.inputs.hashes, os.getcwd(), spec.sft and spec.sft.loss_on]
        with contextlib.ExitStack() as checks:
            for field in fields:
                checks.enter_context(job.pinned.reading(field))
            return stored_dataset(what, trainer_rows)

    def _content(self, field: str) -> Any:
        """What identifies a dataset's rows, wherever its files are."""
        inputs = self.job.inputs
        if field in inputs.row_hashes:
            return inputs.row_hashes[field]
        (selection,) = self.job.pinned.datasets.selections(field)
        names = [os.path.relpath(file, self.job.path(field)) for file in selection.files]
        settings = own_settings(selection.source, but=("weight", "fraction"))
        return [inputs.hashes[field], names, selection.files[0].suffixes, settings, selection.formats]

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        observed = self._mixture()
        observed["data.holdout"] = Declared(self.spec.data.holdout)
        for field, source in self.job.plan.contract.pinned.items():
            if isinstance(source, DataSource | RowFunction):
                settings = own_settings(source, but=("weight", "fraction"))
                observed |= {f"{field}.{name}": Declared(value) for name, value in settings.items()}
        if self.spec.prompt:
            live = trainer.train_dataset[0]
            row = live if live.get("prompt") or live.get("messages") else self._first
            first = (row.get("prompt") or row["messages"])[0]
            text = first["content"] if isinstance(first["content"], str) else first["content"][0].get("text")
            if (first["role"], text) != ("system", self.job.pinned.text("prompt")):
                observed["prompt"] = "another first message"
        return observed

    def _mixture(self) -> dict[str, Any]:
        """The observed `fraction` and `weight` of each dataset: the spec's values if the row counts are as planned."""
        observed: dict[str, Any] = {}
        parts = self.spec.data.train
        planned = epoch_counts(parts, self._sizes)
        for index, (field, part) in enumerate(zip(training_fields(self.spec), parts, strict=True)):
            rows, kept, in_epoch = self._sizes[index], self._kept[index], self._in_epoch[index]
            observed[f"{field}.fraction"] = part.fraction if kept == kept_count(part, rows) else kept / rows
            as_planned = part.weight is None or in_epoch == planned[index]
            observed[f"{field}.weight"] = part.weight if as_planned else in_epoch / self._in_epoch.total()
        return observed


def _by_part(dataset: Dataset) -> Counter[int]:
    return Counter(dataset[PART][:]) if PART in dataset.column_names else Counter({0: len(dataset)})
