"""Calling a dataset's `filter` and `map` functions as `datasets` calls them."""

import asyncio
import inspect
import io
import itertools
import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.secrets import redact_error
from expspec.core.text import display_path, join_words, pluralize
from expspec.sources.row_formats import with_format_of
from expspec.sources.row_store import Located, encoded
from expspec.sources.rows import Row
from expspec.sources.rules import ROWS_SHAPED
from expspec.spec.data import MapFunction, RowFunction

BATCH_SIZE = 1000


class _WrongResult(Exception):
    """What the function returned cannot be used. The message continues a sentence about the function."""


class AppliedFunction:
    """A stage that applies one function to a stream of rows. `own_files` are those of the experiment's code."""

    def __init__(
        self, field: str, section: RowFunction, function: Callable[..., Any], own_files: Container[str]
    ) -> None:
        self.field, self.section, self.function, self.own_files = field, section, function, own_files

    def __call__(self, rows: Iterator[Located]) -> Iterator[Located]:
        done = 0
        while batch := list(itertools.islice(rows, BATCH_SIZE if self.section.batched else 1)):
            try:
                result = self._applied(batch, range(done, done + len(batch)))
            except ExpspecError:
                raise
            except (Exception, SystemExit) as error:
                raise self._failure(error, batch) from None
            yield from result
            done += len(batch)

    def _applied(self, batch: list[Located], indices: range) -> list[Located]:
        section, images = self.section, _Images()
        rows = [images.opened(row) for _, _, row in batch]
        given = {name: [row.get(name) for row in rows] for name in rows[0]} if section.batched else rows[0]
        extra = [list(indices) if section.batched else indices[0]] if section.with_indices else []
        result = self.function(given, *extra)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        if not isinstance(section, MapFunction):
            keeps = list(result) if section.batched else [result]
            if len(keeps) != len(batch):
                raise _WrongResult(f"returned {pluralize(len(keeps), 'value')} for {pluralize(len(batch), 'row')}")
            return list(itertools.compress(batch, keeps))
        shaped = [images.closed(row) for row in _merged(section, given, result, len(batch))]
        places = batch if len(shaped) == len(batch) else [batch[0]] * len(shaped)
        try:
            encoded(shaped)
        except (TypeError, ValueError) as error:
            raise _WrongResult(f"returned {error}") from None
        return [(file, line, row) for (file, line, _), row in zip(places, shaped, strict=True)]

    def _failure(self, error: BaseException, batch: list[Located]) -> RuleViolation:
        file, line, row = batch[0]
        where = "this row" if len(batch) == 1 else f"the {len(batch):,} rows from this one"
        fix = ROWS_SHAPED.fix
        if isinstance(error, _WrongResult):
            message = f"For {where}, `{self.section.symbol}` {error}."
        else:
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in self.own_files]
            place = f" ({display_path(own[-1].filename).rpartition('/')[2]}, line {own[-1].lineno})" if own else ""
            message = f"For {where}, `{self.section.symbol}`{place} raised {redact_error(error)}"
            if isinstance(error, KeyError):
                fix = f"The row's columns are {join_words(row, 'and')}."
        return RuleViolation(ROWS_SHAPED.fail(message, fix=fix, field=self.field, file=display_path(file), line=line))


def _merged(section: MapFunction, given: Row, result: Any, count: int) -> list[Row]:
    """The rows that come out. A batched function may change their number, and then only its own columns remain."""
    is_text = isinstance(result, list if section.batched else str)  # as TRL's `formatting_func` returns
    is_chat = not section.batched and isinstance(result, list) and bool(result) and isinstance(result[0], dict)
    result = {"text": result} if is_text else {"messages": result} if is_chat else result
    if not isinstance(result, Mapping):
        kind = "None" if result is None else f"a {type(result).__name__}"
        raise _WrongResult(f"returned {kind}, and must return a dict of columns")
    kept = {name: value for name, value in given.items() if name not in section.remove_columns}
    new = {} if result is given else dict(result)
    columns = with_format_of(new, kept) if is_text or is_chat else kept | new
    if not section.batched:
        return [columns]
    if any(isinstance(values, str) or not hasattr(values, "__len__") for values in columns.values()):
        raise _WrongResult("must return a list for each column, since it is `batched`")
    if any(len(values) != count for values in new.values()):
        columns = new
    if len(lengths := {len(values) for values in columns.values()}) > 1:
        raise _WrongResult(f"returned columns of different lengths: {join_words(sorted(lengths), 'and')}")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


class _Images:
    """Gives a function embedded images as Pillow images, and turns those that it returns back into bytes."""

    def __init__(self) -> None:
        self._originals: list[tuple[Any, Any]] = []

    def opened(self, row: Row) -> Row:
        return {name: self._opened(value) for name, value in row.items()}

    def closed(self, row: Row) -> Row:
        return {name: self._closed(value) for name, value in row.items()}

    def _opened(self, value: Any) -> Any:
        if isinstance(value, list) and value and _is_embedded(value[0]):
            return [self._opened(item) for item in value]
        if not _is_embedded(value):
            return value
        import PIL.Image

        try:
            image = PIL.Image.open(io.BytesIO(value["bytes"]))
        except OSError:  # audio is stored in the same way
            return value
        self._originals.append((image, value))
        return image

    def _closed(self, value: Any) -> Any:
        if isinstance(value, list) and value and _is_pillow(value[0]):
            return [self._closed(item) for item in value]
        if not _is_pillow(value):
            return value
        for image, original in self._originals:
            if image is value and getattr(image, "tile", None):  # its pixels were never loaded, so none has changed
                return original
        buffer = io.BytesIO()
        (value if value.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else value.convert("RGB")).save(buffer, "PNG")
        return {"bytes": buffer.getvalue(), "path": None}


def _is_embedded(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("bytes"), bytes)


def _is_pillow(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")
