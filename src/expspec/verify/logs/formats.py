"""Choosing the reader for a log, by its content."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from expspec.core.text import LFS_POINTER, open_text
from expspec.verify.logs.console import read_lines
from expspec.verify.logs.documents import is_json_line, read_document
from expspec.verify.logs.entries import Entry, LogFile, unreadable
from expspec.verify.logs.kaggle import is_kaggle_log, read_kaggle_log
from expspec.verify.logs.tables import find_delimiter, read_table
from expspec.verify.logs.tensorboard import event_files, is_event_file, read_events

MAX_LOG_BYTES = 2 * 2**30

_JSON_START = re.compile(r'\{\s*["}]|\[\s*(\{\s*"|\])|[\[{]\s*$')
_NOTEBOOK_START = re.compile(r'\{\s*"(cells|nbformat|nbformat_minor)"\s*:')
_HEAD = 2**16


def read_entries(log: LogFile) -> list[Entry]:
    """Read a log file, or the TensorBoard event files of a folder. Raises `RuleViolation`."""
    files = event_files(log.path) if log.path.is_dir() else [log.path]
    for path in files:
        _check_file(path)
    if log.path.is_dir() or is_event_file(log.path):
        return list(read_events(files, log))
    with open_text(log.path) as file:
        file.reconfigure(errors="replace")  # type: ignore[attr-defined]
        return list(_read_text(file, log))


def _check_file(path: Path) -> None:
    if path.stat().st_size > MAX_LOG_BYTES:
        raise unreadable(path, f"is larger than the limit of {MAX_LOG_BYTES:,} bytes", "Audit a part of it.")
    with open_text(path) as file:
        file.reconfigure(errors="replace")  # type: ignore[attr-defined]
        if file.read(200).lstrip().startswith(LFS_POINTER.decode()):
            raise unreadable(path, "is a Git LFS pointer, not the file itself", "Run `git lfs pull`.")


def _read_text(file: TextIO, log: LogFile) -> Iterable[Entry]:
    head, suffix = file.read(_HEAD).lstrip(), log.path.suffix.lower()
    file.seek(0)
    first = head.partition("\n")[0]
    # A network file system leaves runs of zeros in a console log that two processes wrote to.
    if "\0" in first:
        raise unreadable(log.path, "is not a text file")
    if suffix == ".ipynb" or _NOTEBOOK_START.match(head):
        from expspec.verify.logs.notebook import read_notebook

        return read_notebook(file, log)
    if is_kaggle_log(head):
        return read_kaggle_log(file.read(), log)
    is_json = _JSON_START.match(head) or (suffix == ".json" and "log_history" in head)
    if is_json and not is_json_line(first):
        return read_document(file, log)
    if suffix in (".csv", ".tsv") or (not first.startswith("{") and find_delimiter(first)):
        return read_table(file, log)
    return read_lines(file, log)
