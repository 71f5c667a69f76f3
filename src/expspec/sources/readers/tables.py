"""Reading rows from CSV and TSV files, as programs and spreadsheets write them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from expspec.core.text import join_words, pluralize
from expspec.sources.readers.files import Row, open_data_text, read_error, suffix_of

_HEAD_LINES = 30
"""How far down the header may be."""
_USUAL_COLUMNS = frozenset(
    {"prompt", "completion", "messages", "text", "question", "answer", "instruction", "input", "output", "response"}
    | {"problem", "solution", "query", "context", "label", "image", "id", "score"}
)
_NAME = re.compile(r"[^\W\d][\w ./()#%-]{0,39}")


def read_table(path: Path, encoding: str | None) -> Iterator[tuple[int, Row]]:
    """Read CSV or TSV. Every cell stays a string, so that `007` is not read as 7."""
    return ((line, row) for line, row in _records(path, encoding) if row is not None)


def count_repeated_headers(path: Path, encoding: str | None) -> int:
    """How many lines below the header repeat it, or its title. They are not rows."""
    return sum(row is None for _, row in _records(path, encoding))


def _records(path: Path, encoding: str | None) -> Iterator[tuple[int, Row | None]]:
    csv.field_size_limit(1 << 30)
    delimiters = "\t,;|" if suffix_of(path.name) == ".tsv" else ",;\t|"
    with open_data_text(path, encoding) as file:
        skipped, first = 0, file.readline()
        while first and _is_filler(first):
            skipped, first = skipped + 1, file.readline()
        if first.startswith("```"):
            raise read_error(path, skipped + 1, "Not valid CSV: a Markdown fence.", "Remove it, and the closing one.")
        head = [first, *itertools.islice(file, _HEAD_LINES)]
        start = _header_index(head, delimiters)
        skipped += start
        reader = _reader(head[start], itertools.chain(head[start + 1 :], file), delimiters)
        delimiter = reader.dialect.delimiter
        try:
            header = _header(path, skipped + 1, next(reader, []))
            repeats = [header, *(_trimmed(cells) for cells in csv.reader(head[:start], reader.dialect))]
            first_cells = {cells[0].strip('"') for cells in repeats if cells}
            for cells in reader:
                line = skipped + reader.line_num
                if not any(map(str.strip, cells)):
                    continue
                if cells[0].strip('\ufeff" \t') in first_cells and _trimmed(cells) in repeats:
                    yield line, None
                    continue
                if len(cells) < len(header) or any(cells[len(header) :]):
                    message = f"The row has {pluralize(len(cells), 'cell')}, and the header on line {skipped + 1} has "
                    fix = f"Start the file with its header, and quote each cell that contains {delimiter!r}."
                    raise read_error(path, line, f"{message}{len(header)}.", fix)
                row = dict(zip(header, cells, strict=False))
                row.pop("", None)
                yield line, row
        except csv.Error as error:
            raise read_error(path, skipped + reader.line_num, f"Not valid CSV: {error}.") from None


def _is_filler(line: str) -> bool:
    """Whether a line is empty cells, or Excel's hint at the delimiter."""
    return not line.strip(',;\t|" \n') or line.lower().lstrip('"').startswith("sep=")


def _reader(header: str, rest: Iterable[str], delimiters: str) -> Any:
    """A reader of the header and the lines below it, with the header's delimiter and padding."""
    outside_quotes = "".join(header.split('"')[::2])
    delimiter = max(delimiters, key=outside_quotes.count)
    padded = f"{delimiter} " in outside_quotes and outside_quotes.count(delimiter) == header.count(f"{delimiter} ")
    return csv.reader(itertools.chain([header], rest), delimiter=delimiter, strict=True, skipinitialspace=padded)


def _trimmed(cells: Sequence[str]) -> list[str]:
    """The cells without padding, and without trailing empty ones. Joined files have a byte order mark mid-way."""
    names = [cell.strip() for cell in cells]
    if names and names[0].startswith("\ufeff"):
        names[0] = names[0].strip('\ufeff"')
    while names and not names[-1]:
        names.pop()
    return names


def _header(path: Path, line: int, cells: list[str]) -> list[str]:
    """The column names. An empty one is an index column, as pandas writes."""
    names = _trimmed(cells)
    if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
        raise read_error(path, line, f"The header repeats {join_words(repeated, 'and')}.", "Rename one column.")
    return names


def _header_index(head: Sequence[str], delimiters: str) -> int:
    """Which of a file's first lines is its header: the first, unless that is plainly a title above one."""
    above: list[list[str]] = []
    for index, line in enumerate(head):
        if _is_filler(line):
            continue
        try:
            cells = _trimmed(next(_reader(line, (), delimiters)))
        except csv.Error:  # a quoted cell goes on to the next line, so the rows have begun
            return 0
        if not above and _usual_names(cells):
            return 0
        # A spreadsheet pads its title with empty cells.
        after_gap = _is_filler(head[index - 1]) or head[index - 1].rstrip(" \n").endswith(tuple(delimiters))
        if above and _is_header_below(cells, above, after_gap) and _fits(head[index:], delimiters):
            return index
        above.append(cells)
    return 0


def _is_header_below(cells: list[str], above: list[list[str]], after_gap: bool) -> bool:
    names = [cell for cell in cells if cell]
    if not all(_NAME.fullmatch(name) for name in names):
        return False
    first_is_names = all(cell.isidentifier() for cell in above[0] if cell)
    if all(len(title) < len(cells) for title in above):  # as a header, it would have too few names for this line
        return after_gap or _usual_names(cells) > 0 or not first_is_names
    if first_is_names and len(above[0]) > 1 and "".join(above[0]).islower():
        return False
    return _usual_names(cells) > (0 if after_gap else 1)


def _usual_names(cells: Sequence[str]) -> int:
    return sum(cell.lower() in _USUAL_COLUMNS for cell in cells)


def _fits(lines: Sequence[str], delimiters: str) -> bool:
    """Whether the first line, as a header, has a name for each cell of the row below it."""
    records = (cells for cells in _reader(lines[0], lines[1:], delimiters) if any(cells))
    try:
        width = len(_trimmed(next(records)))
        row: list[str] = next(records, [])
    except csv.Error:  # a long cell runs past the lines at hand
        return True
    return len(row) >= width and not any(row[width:])
