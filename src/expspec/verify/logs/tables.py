"""Logs as CSV or TSV: a column for each metric, or the exports of W&B and TensorBoard."""

import csv
import glob
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from expspec.core.text import join_words, open_text
from expspec.verify.logs.entries import LogFile, unreadable
from expspec.verify.steps.metrics import Row, field_of, is_training, number, parse_row

# W&B names a chart's columns `RUN - METRIC`, `RUN - METRIC__MIN` and `RUN - METRIC__MAX`.
_RUN_SEPARATOR = " - "
# The columns that may hold the step, best first. W&B's own counter also counts evaluations.
_STEP_COLUMNS = ("train/global_step", "global_step", "training/global_step", "step", "_step")
_NAME_COLUMNS = ("tag", "metric", "key", "name")
_NO_VALUE = frozenset(("", "-", "no log", "none", "null", "undefined", "na", "n/a", "#n/a"))
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.' ]\d{3})+")
# TensorBoard saves a chart as `run-RUN-tag-METRIC.csv`, with `_` for each `/`. A browser may add ` (1)`.
_CHART_FILE = re.compile(r"(?P<run>run.*-tag-|.*?[-_ ](?=train_|eval_)|)(?P<tag>.+?)( ?\(\d+\))?")
_REWARD_TAG = re.compile(r"(?:train_)?rewards_(.+?)(?:_(mean|std))?")
_MOST_UNDERSCORES = 6


def find_delimiter(line: str) -> str | None:
    """The delimiter, if the line is the header of a table of training metrics."""
    for delimiter in ",;\t":
        names = [_metric(name.strip('" \n')) for name in _ascii(line).split(delimiter)]
        lower = {name.lower() for name in names}
        if len(names) > 1 and (is_training(parse_row(dict.fromkeys(names, 0.0))) or {"step", "value"} <= lower):
            return delimiter
    return None


def read_table(file: TextIO, log: LogFile) -> list[Row]:
    rows = list(_read(file, log))
    if all("step" in row for row in rows) and len({row["step"] for row in rows}) == len(rows):
        rows.sort(key=lambda row: row["step"])  # a spreadsheet may be sorted by any column
    return rows


def _read(file: TextIO, log: LogFile, *, with_siblings: bool = True) -> Iterable[Row]:
    lines = _cells(file, log.path)
    _, header = next(lines, (0, []))
    lower = [name.lower() for name in header]
    if not {"step", "value"} <= set(lower):
        return _wide(header, lines, log)
    step, value = lower.index("step"), lower.index("value")
    if column := next((name for name in _NAME_COLUMNS if name in lower), None):
        return _long(lines, log, step, lower.index(column), value, lower.index("run") if "run" in lower else None)
    run, tag = _chart_of(log.path)
    if tag is None:
        fix = "Name the file after its metric, such as train_loss.csv, or audit the events.out.tfevents file."
        raise unreadable(log.path, "has one chart of TensorBoard, and its name does not say which metric", fix)
    names = ["step" if index == step else tag if index == value else "" for index in range(len(header))]
    rows = list(_wide(names, lines, log))
    return _with_other_charts(rows, run, log) if with_siblings and run.endswith("-tag-") else rows


def _cells(file: TextIO, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of the header and of each row. Lines above the header are skipped."""
    for above, line in enumerate(file):
        if delimiter := find_delimiter(line):
            reader = csv.reader(map(_ascii, itertools.chain([line], file)), delimiter=delimiter, skipinitialspace=True)
            try:
                yield from ((above + reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
            except csv.Error as error:
                raise unreadable(path, f"is not a valid table: {error}") from None
            return


def _wide(header: list[str], lines: Iterable[tuple[int, list[str]]], log: LogFile) -> Iterator[Row]:
    """Read a table with a column for each metric."""
    names = [_metric(name) for name in header]
    of_runs = [name.rpartition(_RUN_SEPARATOR)[0] for name in header if field_of(_metric(name))]
    _require_one_run(filter(None, of_runs), log)
    lower = [name.lower() for name in names]
    step = next((lower.index(name) for name in _STEP_COLUMNS if name in lower), None)
    columns = {index: name for index, name in enumerate(names) if field_of(name) not in (None, "step")}
    if step is None:
        columns |= {index: name for index, name in enumerate(names) if field_of(name) == "step"}
    else:
        columns[step] = "step"
        lines = _ungrouped(lines, step)
    for line_number, cells in lines:
        values = {name: cells[index] for index, name in columns.items() if index < len(cells)}
        if cells != header and (row := _row(values, line_number, log)):
            yield row


def _long(
    lines: Iterable[tuple[int, list[str]]], log: LogFile, step: int, name: int, value: int, run: int | None
) -> list[Row]:
    """Read a table with a row for each value, as tbparse and MLflow write it."""
    rows, runs = [], set()
    for line_number, cells in _ungrouped(lines, step):
        if len(cells) > max(step, name, value, run or 0) and field_of(cells[name]) not in (None, "step", "runtime"):
            rows.append(_row({"step": cells[step], cells[name]: cells[value]}, line_number, log))
            runs.add("" if run is None else cells[run])
    _require_one_run(sorted(runs), log)
    return _joined(rows)


def _ungrouped(lines: Iterable[tuple[int, list[str]]], step: int) -> list[tuple[int, list[str]]]:
    """Remove the thousands separators of the steps, unless the column is just printed with three decimals."""
    lines = list(lines)
    numbered = [cells for _, cells in lines if step < len(cells) and cells[step][:1].isdigit()]
    if not all(cells[step].endswith(".000") for cells in numbered):
        for cells in numbered:
            if _GROUPED_DIGITS.fullmatch(cells[step]):
                cells[step] = re.sub(r"\D", "", cells[step])
    return lines


def _row(values: dict[str, str], line_number: int, log: LogFile) -> Row:
    """The metrics of a line. It counts as damaged if a cell is neither empty nor a number."""
    values = {name: text for name, text in values.items() if text.lower() not in _NO_VALUE}
    row = parse_row(values)
    if len(row) < len(values) and any(number(text) is None and "/" not in text for text in values.values()):
        log.damaged.append(line_number)
        return row if "step" in row or "step" not in values else Row()
    return row


def _with_other_charts(rows: list[Row], run: str, log: LogFile) -> list[Row]:
    """Add the other charts that were saved from the same run, since TensorBoard exports one metric to a file."""
    own = _chart_of(log.path)[1]
    for path in sorted(log.path.parent.glob(f"{glob.escape(run)}*.csv")):
        if _chart_of(path)[1] not in (None, own) and path.is_file():
            with open_text(path) as file:
                file.reconfigure(errors="replace")  # type: ignore[attr-defined]
                rows += [row for row in _read(file, LogFile(path), with_siblings=False) if "runtime" not in row]
    return _joined(rows)


def _chart_of(path: Path) -> tuple[str, str | None]:
    """The part of a chart's file name that names the run, and its metric if that is a known one."""
    if (match := _CHART_FILE.fullmatch(path.stem)) is None:
        return "", None
    if reward := _REWARD_TAG.fullmatch(match["tag"]):
        return match["run"], "/".join(["rewards", *filter(None, reward.groups())])
    first, *words = match["tag"].split("_", _MOST_UNDERSCORES)
    for separators in itertools.product("_/", repeat=len(words)):
        tag = first + "".join(separator + word for separator, word in zip(separators, words, strict=True))
        if field_of(tag) not in (None, "step"):
            return match["run"], tag
    return match["run"], None


def _joined(rows: Iterable[Row]) -> list[Row]:
    """One row for each step. Of two values of a metric, the later one counts."""
    by_step: dict[float, Row] = {}
    for row in rows:
        if "step" in row:
            by_step.setdefault(row["step"], Row()).update(row)
    return list(by_step.values())


def _require_one_run(names: Iterable[str], log: LogFile) -> None:
    if len(runs := list(dict.fromkeys(names))) > 1:
        problem = f"holds {len(runs):,} runs: {join_words(runs, 'and')}"
        raise unreadable(log.path, problem, "Hide the other runs in the chart, and export it again.")


def _metric(column: str) -> str:
    """The name of a column's metric, or nothing for the bounds that W&B adds."""
    return "" if column.endswith(("__MIN", "__MAX")) else column.rpartition(_RUN_SEPARATOR)[2]


def _ascii(line: str) -> str:
    """Replace full-width digits and punctuation."""
    return line if line.isascii() else unicodedata.normalize("NFKC", line)
