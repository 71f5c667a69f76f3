"""Folders written by `save_to_disk`, of a `Dataset` or a `DatasetDict`."""

import re
from collections.abc import Sequence

from expspec.core.errors import RuleViolation
from expspec.sources.layout.patterns import Splits, matching
from expspec.sources.rules import AVAILABLE


def saved_splits(names: Sequence[str]) -> Splits:
    """The shards of each split, without the cache files that `map` leaves beside them. Empty for other folders."""
    if "state.json" in names and (shards := _shards(names, "")):
        return {"train": shards}
    folders = [name.removesuffix("state.json") for name in matching(names, "*/state.json")]
    if "dataset_dict.json" not in names:
        return {}
    return {folder.rstrip("/"): _shards(names, folder) for folder in folders}


def _shards(names: Sequence[str], folder: str) -> list[str]:
    shard = re.compile(rf"{re.escape(folder)}(data-\d+-of-\d+|dataset)\.arrow")
    return sorted(filter(shard.fullmatch, names))


def require_whole(shards: Sequence[str]) -> None:
    """Raise RuleViolation if a shard is missing, or if an earlier save left shards behind."""
    counts = {int(match[1]) for name in shards if (match := re.search(r"-of-(\d+)\.arrow$", name))}
    if counts and counts != {len(shards)}:
        message = f"The saved dataset has {len(shards)} of its shards, and {shards[0]} is one of {min(counts)}."
        if len(counts) > 1:
            message = f"The folder of {shards[0]} holds the shards of more than one `save_to_disk`."
        raise RuleViolation(AVAILABLE.fail(message, fix="Copy the dataset again, or save it to an empty folder."))
