"""Checking that imported scores cover exactly the held-out rows."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path, join_words, pluralize
from expspec.features.evaluation.checks import SCORES_COVER
from expspec.features.evaluation.heldout import label_of
from expspec.record.reader import Record
from expspec.sources.content import content_hash
from expspec.sources.datasets import HOLDOUT_FIELD, Datasets, is_held_out
from expspec.sources.fetch import fetch
from expspec.sources.rows import Row
from expspec.spec.loader import Contract


def require_coverage(ids: Sequence[str], contract: Contract, record: Record, file: Path) -> None:
    """Raise RuleViolation unless `ids` are those of the held-out rows.

    A file names the rows by `eval.id` or, if that is unset, by their number or by any one column.
    """
    if HOLDOUT_FIELD not in contract.spec.data.held_out_fields():
        return
    rows = _held_out_rows(contract)
    size = len(rows) if rows is not None else record.inputs.rows.get(HOLDOUT_FIELD)
    if size is None:
        return
    possible = _possible_ids(rows or [], size, contract.spec.eval.id if contract.spec.eval else None)
    given = set(ids)
    nearest = max(possible, key=lambda names: len(given.intersection(names)), default=[])
    unrelated = given.isdisjoint(nearest) and not (rows and contract.spec.eval and contract.spec.eval.id)
    if given == set(nearest) or (unrelated and len(given) == size):
        return
    message = f"The file scores {pluralize(len(ids), 'item')}, and `data.eval` has {pluralize(size, 'row')}."
    if not unrelated and (missing := [name for name in nearest if name not in given]):
        message += f" It lacks {join_words(missing, 'and', most=5)}."
    if not unrelated and (extra := sorted(given.difference(nearest))):
        message += f" No held-out row is named {join_words(extra, most=5)}."
    raise RuleViolation(SCORES_COVER.fail(message, file=display_path(file), expected=size, observed=len(ids)))


def _held_out_rows(contract: Contract) -> list[Row] | None:
    """Read the pinned held-out rows. Returns None if this machine lacks them, or if only the job can shape them."""
    paths: dict[str, Path] = {}
    datasets = Datasets(contract, paths)
    with contextlib.suppress(RuleViolation, OSError):
        for field in datasets.sources_of(HOLDOUT_FIELD):
            source, held_out = datasets.source(field), is_held_out(field)
            paths[field] = fetch(source, contract.root, offline=True, held_out=held_out)
            if source.sha256 not in (None, content_hash(source, paths[field], held_out)):
                return None
        if datasets.can_read(HOLDOUT_FIELD):
            return [row for part in datasets.selections(HOLDOUT_FIELD) for _, _, row in part]
    return None


def _possible_ids(rows: Sequence[Row], size: int, column: str | None) -> list[list[str]]:
    numbers = [[str(number) for number in range(first, first + size)] for first in (1, 0)]
    columns = [column] if column else [name for row in rows[:1] for name in row if isinstance(row[name], str | int)]
    by_column = [[label_of(row.get(name)) or "" for row in rows] for name in columns if rows]
    return by_column if column else numbers + [names for names in by_column if len(set(names)) == size]
