"""Building the dataset: the pinned rows, their images, the system prompt, and the mixture of several sources."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow
from datasets import Dataset, Features, Image, Json, List, concatenate_datasets

from expspec.core.text import display_path
from expspec.plan.mixture import epoch_counts, epoch_order, kept_count, kept_rows, weighted_shares
from expspec.plan.steps import training_fields
from expspec.runtime.compat.types import Trainer
from expspec.runtime.images import PLACE, require_readable
from expspec.runtime.job import Build, Declared, Feature, Job, PartSizes
from expspec.sources.images import placed
from expspec.sources.rows import Row
from expspec.spec.data import DataSource

PART = "expspec_part"
"""In a mixture, the column with the index of the dataset that a row came from."""

_Located = tuple[Path, int, Row]
_IMAGE_ROWS_AT_ONCE = 256


def load_rows(job: Job, field: str) -> list[Row]:
    """All rows of the data source at this field, as the trainer gets them.

    If any row has an image, every row has a list of paths or bytes in `images`, which `as_dataset` decodes.
    """
    return [row for _, _, row in _prepared(job, job.pinned.rows(field))]


def _prepared(job: Job, rows: list[_Located]) -> list[_Located]:
    if any(row.get("image") or row.get("images") for _, _, row in rows):
        rows = [(file, line, placed(row, file, line)) for file, line, row in rows]
        require_readable(rows)
    else:  # TRL treats any dataset with one of these columns as a vision dataset
        rows = [(file, line, _without(row, "image", "images")) for file, line, row in rows]
    if job.spec.prompt is None:
        return rows
    prompt = job.pinned.text("prompt")
    return [(file, line, with_system_prompt(row, prompt, job.spec.method)) for file, line, row in rows]


def with_system_prompt(row: Row, prompt: str, method: str) -> Row:
    """Put the system prompt first. A plain-text row is converted to a conversation for that."""
    row = dict(row)
    if method == "grpo" and row.get("prompt") is None:  # with an environment, the prompt is optional
        row["prompt"] = ""
    for column, role in {"prompt": "user", **({"completion": "assistant"} if method == "sft" else {})}.items():
        if isinstance(row.get(column), str):
            row[column] = [{"role": role, "content": row[column]}]
    column = "messages" if method == "sft" and row.get("completion") is None and row.get("messages") else "prompt"
    in_parts = isinstance(row[column][0].get("content"), list)
    system = {"role": "system", "content": [{"type": "text", "text": prompt}] if in_parts else prompt}
    return row | {column: [system, *row[column]]}


def as_dataset(rows: list[Row]) -> Dataset:
    """Build a dataset column by column, since `from_list` drops columns that the first row lacks.

    Images decode lazily.
    """
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [_column(name, [row.get(name) for row in rows]) for name in names]
    return concatenate_datasets(columns, axis=1) if columns else Dataset.from_dict({})


def _column(name: str, values: list[Any]) -> Dataset:
    """One column with its values unchanged. By default `datasets` adds missing keys, and may read "42" as 42."""
    if name == "images":
        stored = [[str(image) if isinstance(image, Path) else image for image in images or ()] for images in values]
        pieces = (stored[start:][:_IMAGE_ROWS_AT_ONCE] for start in range(0, len(stored), _IMAGE_ROWS_AT_ONCE))
        return concatenate_datasets([Dataset.from_dict({name: p}, Features({name: List(Image())})) for p in pieces])
    try:
        if (array := pyarrow.array(values)).to_pylist() == values:
            return Dataset(pyarrow.table({name: array}))
    except (pyarrow.ArrowException, OverflowError):
        pass
    try:
        texts = [None if value is None else json.dumps(value, allow_nan=False) for value in values]
    except (TypeError, ValueError):
        return Dataset.from_dict({name: values}, on_mixed_types="use_json")
    return Dataset.from_dict({name: texts}, Features({name: Json()}))


def _without(row: Row, *columns: str) -> Row:
    return {name: value for name, value in row.items() if name not in columns}


class Data(Feature[Trainer]):
    def configure(self, build: Build) -> None:
        parts, seed = self.spec.data.train, self.spec.seed
        self._sizes, kept, located = [], [], []
        for index, field in enumerate(training_fields(self.spec)):
            rows = self.job.pinned.rows(field)
            chosen = [rows[number] for number in kept_rows(parts[index], len(rows), seed)]
            located += [(file, line, row | {PART: index} if len(parts) > 1 else row) for file, line, row in chosen]
            self._sizes.append(len(rows))
            kept.append(len(chosen))
        dataset = as_dataset(self._for_trainer(located))
        self._first = dataset[0]
        self._kept = _by_part(dataset)
        if len(parts) > 1 and weighted_shares(parts):
            dataset = dataset.select(epoch_order(kept, epoch_counts(parts, self._sizes), seed))
        self._in_epoch = _by_part(dataset)
        build.keywords["train_dataset"], build.has_images = dataset, "images" in dataset.column_names
        kept, in_epoch = ([counts[index] for index in range(len(parts))] for counts in (self._kept, self._in_epoch))
        build.parts = PartSizes(self._sizes, kept, in_epoch)
        if self.spec.trl.get("eval_strategy", "no") != "no":
            build.keywords["eval_dataset"] = as_dataset(self._for_trainer(self.job.pinned.rows("data.eval")))

    def _for_trainer(self, located: list[_Located]) -> list[Row]:
        located = _prepared(self.job, located)
        rows, sft = [row for _, _, row in located], self.spec.sft
        if sft is None or not rows:
            return rows
        if "images" in rows[0]:
            rows = [row | {PLACE: f"{display_path(file)}:{line}"} for file, line, row in located]
        if rows[0].get("completion") is None:  # TRL treats any row with a `prompt` as prompt-completion
            return [_without(row, "prompt") for row in rows]
        if "images" in rows[0] and sft.loss_on == "assistant":  # with images, TRL finds the turns only in `messages`
            return [_without(r, "prompt", "completion") | {"messages": r["prompt"] + r["completion"]} for r in rows]
        return [_without(row, "messages", "text") for row in rows] if "images" in rows[0] else rows

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        observed = self._mixture()
        for field, source in self.job.plan.contract.pinned.items():
            if isinstance(source, DataSource):
                observed |= {
                    f"{field}.{name}": Declared(getattr(source, name))
                    for name in ("split", "subset", "columns", "encoding")
                }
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
