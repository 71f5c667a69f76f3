"""A progress bar for preparing data. It appears only if the work takes a while."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def with_progress(rows: Iterable[T], description: str, total: int | None) -> Iterable[T]:
    """In a log file the bar is redrawn only twice a minute."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(rows, description, total, unit=" rows", delay=2, mininterval=interval, maxinterval=2 * interval)
