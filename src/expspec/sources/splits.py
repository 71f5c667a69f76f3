"""Which files of a folder or repository make up a split."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from expspec.core.errors import RuleViolation
from expspec.core.text import join_words
from expspec.sources.rows import SUFFIXES
from expspec.sources.rules import AVAILABLE
from expspec.spec.data import DataSource

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json", "state.json")
_GLOB = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def choose(names: Sequence[str], source: DataSource, held_out: bool, card: Path | None = None) -> list[str]:
    """The files of the source's split: as the dataset card declares them, or else by keywords in their paths."""
    names = [name for name in names if name.lower().endswith(SUFFIXES) and Path(name).name not in _NOT_DATA]
    declared = _declared(card, source.subset, names) if card is not None and card.is_file() else {}
    splits = declared or _by_keywords(names, source, held_out)
    usual = ["validation", "test"] if held_out else ["train"]
    wanted = [source.split] if source.split else usual
    for split in wanted:
        if splits.get(split):
            return splits[split]
    subset = f" in the subset {source.subset}" if source.subset else ""
    found = (
        f"splits: {join_words(declared, 'and')}" if declared else f"data files: {join_words(names, 'and') or 'none'}"
    )
    message = f"{source.location} has no {join_words(wanted)} files{subset}. Its {found}."
    raise RuleViolation(AVAILABLE.fail(message, fix="Set `split` and `subset`, or name one file."))


def is_whole_series(names: Sequence[str]) -> bool:
    """Whether these are a complete set of numbered shards, such as `train-00001-of-00003.parquet`."""
    series: dict[tuple[str, int], set[str]] = {}
    for name in names:
        shard = re.fullmatch(r"(.*?)(\d+)-of-(\d+)[^/]*", name)
        if shard is None:
            return False
        series.setdefault((shard[1], int(shard[3])), set()).add(shard[2])
    return all(len(numbers) == total for (_, total), numbers in series.items())


def _by_keywords(names: Sequence[str], source: DataSource, held_out: bool) -> dict[str, list[str]]:
    inside = [name for name in names if source.subset is None or source.subset in Path(name).parts[:-1]]
    words: dict[str, Sequence[str]] = dict(_WORDS)
    if source.split:
        words.setdefault(source.split, (source.split,))
    splits = {split: [name for name in inside if _mentions(name, spellings)] for split, spellings in words.items()}
    if any(splits.values()) or source.split not in (None, "train"):
        return splits
    return {"validation" if held_out and not source.split else "train": inside}


def _mentions(name: str, words: Sequence[str]) -> bool:
    return any(re.search(rf"(^|[/._ -]){re.escape(word)}($|[/._ \d-])", name, re.IGNORECASE) for word in words)


def _declared(card: Path, subset: str | None, names: Sequence[str]) -> dict[str, list[str]]:
    """The splits in a dataset card's front matter. Empty if it has none or cannot be parsed."""
    front = re.match(r"\s*---\s*\n(.*?)\n---", card.read_text(encoding="utf-8-sig", errors="replace"), re.DOTALL)
    try:
        config = _config(yaml.load(front[1] if front else "", yaml.BaseLoader)["configs"], subset)
        entries = config["data_files"]
        if isinstance(entries, str) or isinstance(entries[0], str):
            entries = [{"split": "train", "path": entries}]
        return {entry["split"]: _matching(names, entry["path"], config.get("data_dir", "")) for entry in entries}
    except (yaml.YAMLError, KeyError, TypeError, IndexError, AttributeError, RecursionError, re.error):
        return {}


def _config(configs: list[dict[str, Any]], subset: str | None) -> dict[str, Any]:
    for config in configs:
        is_default = len(configs) == 1 or config["config_name"] == "default" or config.get("default") == "true"
        if config["config_name"] == subset or (subset is None and is_default):
            return config
    message = f"The dataset has the subsets {join_words((config['config_name'] for config in configs), 'and')}."
    raise RuleViolation(AVAILABLE.fail(message, fix="Set `subset` to one of them."))


def _matching(names: Sequence[str], globs: str | list[str], folder: str) -> list[str]:
    patterns = []
    for glob in [globs] if isinstance(globs, str) else globs:
        parts = re.findall(r"\*\*/?|\[[^\]]+\]|.", Path(folder, glob).as_posix())
        patterns.append("".join(_GLOB.get(part) or (part if len(part) > 1 else re.escape(part)) for part in parts))
    return [name for name in names if any(re.fullmatch(pattern, name) for pattern in patterns)]
