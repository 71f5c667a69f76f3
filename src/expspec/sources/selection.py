"""The rows that one data source gives: its slice of the files, shaped, renamed and converted to TRL's formats."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path, join_words
from expspec.sources.row_formats import Formats
from expspec.sources.row_store import Located, restored_rows, shuffled
from expspec.sources.rows import Row, read_rows
from expspec.sources.rules import DATA_READS, ROWS_SHAPED
from expspec.spec.data import DataSource

Stage = Callable[[Iterator[Located]], Iterator[Located]]


@dataclass(frozen=True)
class Selection:
    """A data source's rows, which can be streamed any number of times.

    `slices` has the files and the row numbers of each part of `split`, and `columns` every column in the files.
    `stored` is the file with the rows that `filter` and `map` gave. `held_out` has the numbers of the rows that
    `data.holdout` took; the selection is those rows if `is_holdout`, and otherwise the rest.
    """

    field: str
    source: DataSource
    files: tuple[Path, ...]
    formats: Formats
    slices: tuple[tuple[tuple[Path, ...], range], ...] = ()
    columns: tuple[str, ...] = ()
    stored: Path | None = None
    held_out: frozenset[int] = frozenset()
    is_holdout: bool = False

    @property
    def identity(self) -> list[Any]:
        """Everything but the files' content that decides which rows come out."""
        settings = self.source.model_dump(exclude={"weight", "fraction"})
        return [settings, self.files, self.formats, self.stored, sorted(self.held_out), self.is_holdout]

    def __iter__(self) -> Iterator[Located]:
        rows = self._restored(self.stored) if self.stored else self.shaped()
        if self.held_out or self.is_holdout:
            rows = (row for number, row in enumerate(rows) if (number in self.held_out) == self.is_holdout)
        for file, line, row in rows:
            if self.source.columns:
                row = renamed(row, self.source.columns, file, line)
            try:
                row = self.formats.converted(row)
            except ValueError as error:
                raise RuleViolation(DATA_READS.fail(str(error), file=display_path(file), line=line)) from None
            yield file, line, row

    def shaped(self, functions: Sequence[Stage] = ()) -> Iterator[Located]:
        """The rows after the slice, the `functions` (`filter` and `map`), `template`, `shuffle` and `limit`."""
        source, rows = self.source, self._sliced()
        assert bool(functions) == source.runs_functions, "only the job runs the functions"
        if source.runs_functions or source.template:  # as in `datasets`, a column that a row lacks is None
            absent = dict.fromkeys(self.columns)
            rows = ((file, line, absent | row) for file, line, row in rows)
        for function in functions:
            rows = function(rows)
        if source.shuffle is not None:
            rows = shuffled(rows, self.files, source.shuffle)
        rows = itertools.islice(rows, source.limit) if source.limit else rows
        return self._templated(rows) if source.template else rows

    def _sliced(self) -> Iterator[Located]:
        if not self.slices:
            yield from file_rows(self.files, self.source)
        for files, numbers in self.slices:
            yield from itertools.islice(file_rows(files, self.source), numbers.start, numbers.stop)

    def _restored(self, stored: Path) -> Iterator[Located]:
        with stored.open("rb") as lines:
            yield from restored_rows(lines, self.files)

    def _templated(self, rows: Iterable[Located]) -> Iterator[Located]:
        from expspec.sources.row_template import RowTemplate, TemplateFailed

        template = RowTemplate(self.source.template, f"{self.field}.template")
        for file, line, row in rows:
            try:
                yield file, line, template.applied(row)
            except TemplateFailed as error:
                place: dict[str, Any] = {"field": error.field, "file": display_path(file), "line": line}
                raise RuleViolation(ROWS_SHAPED.fail(str(error), fix=error.fix or ROWS_SHAPED.fix, **place)) from None


def file_rows(files: Iterable[Path], source: DataSource) -> Iterator[Located]:
    """Every row as the files have it."""
    for path in files:
        for line, row in read_rows(path, source.encoding):
            yield path, line, row


def renamed(row: Row, columns: Mapping[str, str], path: Path, line: int) -> Row:
    if absent := [name for name in columns.values() if name not in row]:
        message = f"`columns` names {join_words(absent, 'and')}, and this row has only {join_words(row, 'and')}."
        raise RuleViolation(DATA_READS.fail(message, fix="Correct `columns`.", file=display_path(path), line=line))
    kept = {name: value for name, value in row.items() if name not in columns.values()}
    return kept | {ours: row[theirs] for ours, theirs in columns.items()}
