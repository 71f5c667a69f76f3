"""Storing rows in Arrow with their values unchanged.

By default `datasets` drops columns that the first row lacks, adds missing keys to messages, and may read "42" as 42.
"""

import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow
from datasets import Dataset, Features, Image, Json, List

from expspec.sources.rows import Row

_ROWS_AT_ONCE, _IMAGE_ROWS_AT_ONCE = 1000, 256


def as_dataset(rows: list[Row]) -> Dataset:
    """A dataset in memory. Images decode lazily."""
    return Dataset(_Layout().table(rows)) if any(rows) else Dataset.from_dict({})


def write_arrow(rows: Callable[[], Iterable[Row]], path: Path) -> None:
    """Stream rows into a file for `Dataset.from_file`.

    The column types come from the first rows. If later rows need wider ones, `rows` is read again.
    """
    layout = _Layout()
    while not _written(iter(rows()), layout, path):
        pass


def _written(rows: Any, layout: "_Layout", path: Path) -> bool:
    """Returns False if a column's type changed after the first batch. `layout` has then seen every row."""
    first = layout.table(list(itertools.islice(rows, _IMAGE_ROWS_AT_ONCE)))
    size, fits = _IMAGE_ROWS_AT_ONCE if "images" in first.column_names else _ROWS_AT_ONCE, True
    with path.open("wb") as file, pyarrow.ipc.new_stream(file, first.schema) as writer:
        writer.write_table(first)
        while batch := list(itertools.islice(rows, size)):
            table = layout.table(batch)
            if fits := fits and table.schema == first.schema:
                writer.write_table(table)
    return fits


class _Layout:
    """The columns that have been seen so far."""

    def __init__(self) -> None:
        self._columns: dict[str, _Column] = {}

    def table(self, rows: list[Row]) -> Any:
        for name in dict.fromkeys(name for row in rows for name in row):
            self._columns.setdefault(name, _Column())
        arrays, features = {}, Features()
        for name, column in self._columns.items():
            values = [row.get(name) for row in rows]
            arrays[name], features[name] = _images(values) if name == "images" else column.encoded(values)
        return pyarrow.table(arrays).cast(features.arrow_schema)


class _Column:
    """A column is stored in an Arrow type if that gives its values back exactly, and otherwise as JSON."""

    def __init__(self) -> None:
        self._type: Any = pyarrow.null()
        self._is_exact = self._is_json = True

    def encoded(self, values: list[Any]) -> tuple[Any, Any]:
        """The array and its `datasets` feature."""
        if self._is_exact:
            array = self._array(values)
            self._is_exact = array is not None and array.to_pylist() == values
            if self._is_exact:
                return _typed(array)
        if self._is_json:
            try:
                return _as_json(values, allow_nan=False)
            except (TypeError, ValueError):  # NaN, bytes or dates
                self._is_json = False
        array = self._array(values)
        return _as_json(values, default=str) if array is None else _typed(array)

    def _array(self, values: list[Any]) -> Any:
        """The values in a type that holds the earlier ones too. None if there is none."""
        if self._type is None:
            return None
        try:
            array = pyarrow.array(values)
            schemas = [pyarrow.schema({"column": kind}) for kind in (self._type, array.type)]
            self._type = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
            return array if array.type == self._type else pyarrow.array(values, self._type)
        except (pyarrow.ArrowException, OverflowError, UnicodeError):
            self._type = None
            return None


def _typed(array: Any) -> tuple[Any, Any]:
    return array, Features.from_arrow_schema(pyarrow.schema({"column": array.type}))["column"]


def _as_json(values: list[Any], **options: Any) -> tuple[Any, Any]:
    texts = [None if value is None else json.dumps(value, **options) for value in values]
    return pyarrow.array(texts, pyarrow.string()), Json()


def _images(values: list[Any]) -> tuple[Any, Any]:
    def stored(image: Any) -> Any:
        return Image().encode_example(str(image) if isinstance(image, Path) else image)

    lists = [[stored(image) for image in images or ()] for images in values]
    return pyarrow.array(lists, pyarrow.list_(Image().pa_type)), List(Image())
