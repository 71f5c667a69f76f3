"""The subsets and splits that a dataset card declares in its front matter."""

import glob
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from expspec.core.errors import RuleViolation
from expspec.core.text import join_words
from expspec.sources.layout.patterns import matching
from expspec.sources.rules import AVAILABLE

_TRUE = ("true", "yes", "on", "1")
_READING_OPTIONS = ("sample_by", "keep_linebreaks", "names", "column_names", "header", "skiprows", "nrows", "filters")


@dataclass(frozen=True)
class Config:
    """One subset. `patterns` has each split's globs, or is empty if the splits are to be found from `folder`.

    `options` are the card's settings that change the rows which `datasets` reads, and that are not applied here.
    """

    folder: str
    patterns: dict[str, list[str]]
    options: list[str]

    def files(self, names: Sequence[str], split: str) -> list[str]:
        """The split's files, in the order of its patterns."""
        files = []
        for pattern in self.patterns.get(split, ()):
            matches = matching(names, posixpath.join(self.folder, pattern))
            if not matches and not glob.has_magic(pattern):
                message = f"The dataset card lists {pattern} in the {split} split, and there is no such file."
                raise RuleViolation(AVAILABLE.fail(message, fix="Restore the file, or correct the card's `configs`."))
            files += matches
        return files


def config_of(card: Path | None, subset: str | None) -> Config | None:
    """The card's entry for a subset, or its default one. None without a card, or if it has no valid `configs`."""
    if card is None or not card.is_file():
        return None
    front = re.match(r"\s*---\s*\n(.*?)\n---", card.read_text(encoding="utf-8-sig", errors="replace"), re.DOTALL)
    try:
        configs = yaml.load(front[1] if front else "", yaml.BaseLoader)["configs"]
        if not configs:
            return None
        entry = _entry({config["config_name"]: config for config in configs}, subset)
        folder = posixpath.normpath(_value(entry.get("data_dir")) or ".")
        options = [name for name in _READING_OPTIONS if name in entry]
        return Config("" if folder == "." else folder, _patterns(_value(entry.get("data_files"))), options)
    except (yaml.YAMLError, KeyError, TypeError, IndexError, AttributeError, RecursionError):
        return None


def _value(value: Any) -> Any:
    return None if value in ("null", "~") else value


def _entry(configs: dict[str, dict[str, Any]], subset: str | None) -> dict[str, Any]:
    for name, config in configs.items():
        is_default = len(configs) == 1 or name == "default" or config.get("default", "").lower() in _TRUE
        if name == subset or (subset is None and is_default):
            return config
    message = f"The dataset has the subsets {join_words(configs, 'and')}."
    raise RuleViolation(AVAILABLE.fail(message, fix="Set `subset` to one of them."))


def _patterns(entries: Any) -> dict[str, list[str]]:
    if not entries:
        return {}
    if isinstance(entries, str) or isinstance(entries[0], str):
        entries = [{"split": "train", "path": entries}]
    paths = {entry["split"]: entry["path"] for entry in entries}
    return {split: [path] if isinstance(path, str) else list(map(str, path)) for split, path in paths.items()}
