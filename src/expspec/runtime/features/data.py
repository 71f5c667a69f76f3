"""The rows: reading the pinned files, renaming columns, and putting the system prompt first."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset

from expspec.plan.steps import training_fields
from expspec.runtime.job import Build, Feature, Job
from expspec.sources.data import rows_of
from expspec.sources.inputs import read_text
from expspec.sources.rows import Row
from expspec.spec.data import DataSource


def load_rows(job: Job, field: str) -> list[Row]:
    """The rows of the data source at this field, as the trainer gets them."""
    source = job.plan.contract.pinned[field]
    assert isinstance(source, DataSource)
    rows = (row for _, _, row in rows_of([Path(file) for file in job.inputs["files"][field]], source.columns))
    prompt = read_text(job.path("prompt")) if job.spec.prompt else None
    return list(rows) if prompt is None else [with_system_prompt(row, prompt, job.spec.method) for row in rows]


def with_system_prompt(row: Row, prompt: str, method: str) -> Row:
    """A row of plain text becomes a conversation, since only that has a place for a system prompt."""
    row = dict(row)
    if method == "grpo" and row.get("prompt") is None:  # a task of an environment needs none
        row["prompt"] = ""
    for column, role in {"prompt": "user", **({"completion": "assistant"} if method == "sft" else {})}.items():
        if isinstance(row.get(column), str):
            row[column] = [{"role": role, "content": row[column]}]
    column = "messages" if method == "sft" and row.get("completion") is None else "prompt"
    in_parts = isinstance(row[column][0].get("content"), list)
    system = {"role": "system", "content": [{"type": "text", "text": prompt}] if in_parts else prompt}
    return row | {column: [system, *row[column]]}


def as_dataset(rows: list[Row]) -> Dataset:
    """By columns, since `from_list` would drop a column that the first row lacks."""
    names = dict.fromkeys(name for row in rows for name in row)
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in names}, on_mixed_types="use_json")


class Data(Feature):
    order = 20

    def configure(self, build: Build) -> None:
        rows = [row for field in training_fields(self.spec) for row in load_rows(self.job, field)]
        if self.spec.sft and rows and rows[0].get("completion") is None:  # TRL takes any `prompt` for half of a pair
            rows = [{name: value for name, value in row.items() if name != "prompt"} for row in rows]
        self._first = rows[0]
        build.keywords["train_dataset"] = as_dataset(rows)
        if self.spec.trl.get("eval_strategy", "no") != "no":
            build.keywords["eval_dataset"] = as_dataset(load_rows(self.job, "data.eval"))

    def observe(self, trainer: Any) -> Mapping[str, Any]:
        """How a source is split and renamed is fixed by what was read, so those fields are the ones that were used."""
        observed: dict[str, Any] = {}
        for field, source in self.job.plan.contract.pinned.items():
            if isinstance(source, DataSource):
                observed |= {f"{field}.{name}": getattr(source, name) for name in ("split", "subset", "columns")}
                observed |= {f"{field}.{n}": getattr(source, n) for n in ("weight", "fraction") if hasattr(source, n)}
        if self.spec.prompt:
            live = trainer.train_dataset[0]
            row = live if live.get("prompt") or live.get("messages") else self._first
            first = (row.get("prompt") or row["messages"])[0]
            text = first["content"] if isinstance(first["content"], str) else first["content"][0]["text"]
            if (first["role"], text) != ("system", read_text(self.job.path("prompt"))):
                observed["prompt"] = "another first message"
        return observed
