"""Datasets as memory-mapped Arrow files in the cache, shared by ranks, resumes and runs on the same rows.

`datasets` keeps what it derives from such a file, such as the tokenized rows, in the same folder.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from datasets import Dataset

from expspec.core.cache import cache_entry, cache_key
from expspec.core.hashing import sha256_file
from expspec.core.jsonio import write_atomic
from expspec.plan.requirements import installed
from expspec.runtime.dataset.columns import write_arrow
from expspec.sources.rows import Row

# `datasets` names a derived file after the function and its arguments, and does not notice a library's upgrade.
_LIBRARIES = ("trl", "transformers", "tokenizers", "datasets", "jinja2")


def stored_dataset(what: Any, rows: Callable[[], Iterable[Row]]) -> Dataset:
    """The dataset that `what` determines. `rows` is called only if the cache lacks it, or its copy is damaged."""
    with cache_entry(cache_key("dataset", what, installed(_LIBRARIES))) as folder:
        file, checksum = folder / "rows.arrow", folder / "rows.sha256"
        if not (file.is_file() and checksum.is_file() and checksum.read_bytes() == sha256_file(file).encode()):
            partial = folder / f"rows.{os.getpid()}.partial"
            try:
                write_arrow(rows, partial)
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)
            write_atomic(checksum, sha256_file(file))
        return Dataset.from_file(str(file))


def folder_of(dataset: Dataset) -> Path | None:
    """The cache folder of a stored dataset, or of one that was derived from it."""
    files = getattr(dataset, "cache_files", None)
    folder = Path(files[0]["filename"]).parent if files else None
    return folder if folder and (folder / "rows.sha256").is_file() else None


def derived(dataset: Dataset, what: Any, compute: Callable[[], Any]) -> Any:
    """A JSON value that takes a pass over a dataset, kept beside its files."""
    if (folder := folder_of(dataset)) is None:
        return compute()
    file = folder / f"{cache_key(what, dataset.cache_files, len(dataset))}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    value = compute()
    with contextlib.suppress(OSError):
        write_atomic(file, json.dumps(value))
    return value
