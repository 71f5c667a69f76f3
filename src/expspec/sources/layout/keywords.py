"""Finding a split by keywords anywhere in the paths, for layouts in which `datasets` finds none."""

import re
from collections.abc import Sequence

from expspec.sources.layout.patterns import KEYWORDS

_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json", "state.json")


def by_keywords(names: Sequence[str], split: str, subset: str | None, *, or_all: bool) -> list[str]:
    """The files that mention the split, in a folder named `subset`. With `or_all`, all, if none mentions any split."""
    names = [name for name in names if name.rpartition("/")[2] not in _NOT_DATA]
    inside = [name for name in names if subset is None or subset in name.split("/")[:-1]]
    if or_all and not any(mentions(name, other) for name in inside for other in KEYWORDS):
        return inside
    return [name for name in inside if mentions(name, split)]


def mentions(name: str, split: str) -> bool:
    words = "|".join(map(re.escape, KEYWORDS.get(split, (split,))))
    return bool(re.search(rf"(^|[/._ -])({words})($|[/._ \d-])", name, re.IGNORECASE))
