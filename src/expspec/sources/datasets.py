"""A spec's datasets: which rows each field stands for, once the files are at hand."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from expspec.sources.holdout import choose_holdout
from expspec.sources.row_formats import Formats
from expspec.sources.selection import Selection
from expspec.sources.tally import Tally, data_files, tally
from expspec.spec.data import DataSource
from expspec.spec.evaluation import MAIN_SET
from expspec.spec.fields import item_path
from expspec.spec.loader import Contract
from expspec.spec.model import Spec

HOLDOUT_FIELD = MAIN_SET
"""The rows of `data.holdout` go by this name, as if the spec had named them there."""

RunFunctions = Callable[[Selection], Path]
"""Applies a source's `filter` and `map`, and returns the file that has the result."""


def training_fields(spec: Spec) -> list[str]:
    """The spec field of each training dataset."""
    return [item_path("data.train", index, len(spec.data.train)) for index in range(len(spec.data.train))]


def is_held_out(name: str) -> bool:
    return name.split(".")[:2] in (["data", "eval"], ["data", "extra_eval"])


class Datasets:
    """`paths` has the file or folder of each available source. Without `run_functions`, no user code runs."""

    def __init__(
        self, contract: Contract, paths: Mapping[str, Path], run_functions: RunFunctions | None = None
    ) -> None:
        self.contract, self.paths, self.run_functions = contract, paths, run_functions
        self.training = training_fields(contract.spec)
        self._tallies: dict[str, Tally] = {}
        self._whole: dict[str, Selection] = {}

    def source(self, field: str) -> DataSource:
        source = self.contract.pinned[field]
        assert isinstance(source, DataSource)
        return source

    def files(self, field: str) -> list[Path]:
        return data_files(self.paths[field], self.source(field), is_held_out(field))

    def tally(self, field: str) -> Tally:
        if field not in self._tallies:
            self._tallies[field] = tally(self.files(field), self.source(field))
        return self._tallies[field]

    def is_split(self, field: str) -> bool:
        """Whether the field is on either side of `data.holdout`."""
        data = self.contract.spec.data
        return data.holdout is not None and data.eval is None and field in (HOLDOUT_FIELD, *self.training)

    def sources_of(self, field: str) -> list[str]:
        """The data sources that decide a field's rows."""
        return self.training if self.is_split(field) else [field]

    def can_read(self, field: str) -> bool:
        needed = self.sources_of(field)
        if not all(name in self.paths for name in needed):
            return False
        return self.run_functions is not None or not any(self.source(name).runs_functions for name in needed)

    def selections(self, field: str) -> list[Selection]:
        """The rows of a field, in parts."""
        if not self.is_split(field):
            return [self.whole(field)]
        parts = [replace(self.whole(name), held_out=numbers) for name, numbers in self._holdout.items()]
        if field == HOLDOUT_FIELD:
            return [replace(part, is_holdout=True) for part in parts if part.held_out]
        return [part for part in parts if part.field == field]

    def whole(self, field: str) -> Selection:
        """A source's rows before `data.holdout`."""
        if field not in self._whole:
            selection = self._selection(field)
            if selection.source.runs_functions and self.run_functions:
                selection = replace(selection, stored=self.run_functions(selection))
            self._whole[field] = selection
        return self._whole[field]

    def _selection(self, field: str) -> Selection:
        spec, source, path = self.contract.spec, self.source(field), self.paths[field]
        is_for_model = field.startswith("data.")
        has_tasks = spec.grpo is not None and spec.grpo.environment is not None
        formats = Formats(alpaca=is_for_model and not has_tasks, system_column=is_for_model and spec.prompt is None)
        selection = Selection(field, source, tuple(self.files(field)), formats)
        if not source.is_shaped:
            return selection
        found, slices = self.tally(field), []
        for part in source.slices:
            files = data_files(path, source.model_copy(update={"split": part.name}), is_held_out(field))
            slices.append((tuple(files), part.rows(sum(found.counts[file] for file in files))))
        return replace(selection, slices=tuple(slices), columns=found.columns)

    @cached_property
    def _holdout(self) -> dict[str, frozenset[int]]:
        spec = self.contract.spec
        assert spec.data.holdout is not None
        parts = [self.whole(name) for name in self.training]
        chosen = choose_holdout(parts, spec.data.holdout, spec.eval.group if spec.eval else None)
        return dict(zip(self.training, chosen, strict=True))
