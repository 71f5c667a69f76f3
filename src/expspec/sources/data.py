"""Which files of a data source make up a split, and what its rows look like."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from expspec.core.errors import Refusal
from expspec.core.hashing import files_below
from expspec.core.text import listed, shown
from expspec.sources.problems import AVAILABLE, DATA_READS
from expspec.sources.rows import SUFFIXES, Row, read_rows
from expspec.spec.data import DataSource

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json", "state.json")
_CONVERSATIONS = ("prompt", "completion", "messages")


@dataclass
class DataFacts:
    """What one pass over the rows found, after `columns` renamed them.

    `shapes` has the first place of each kind of row, such as ("prompt", "completion") or ("messages",), with a flag
    for conversations. `columns` counts the rows that have a value in each.
    """

    files: list[Path]
    rows: int = 0
    columns: Counter[str] = field(default_factory=Counter)
    shapes: dict[tuple[tuple[str, ...], bool], tuple[Path, int]] = field(default_factory=dict)
    first_system_message: tuple[Path, int] | None = None


def data_files(path: Path, source: DataSource, held_out: bool) -> list[Path]:
    if not path.is_dir():
        if source.split or source.subset:
            message = f"{shown(path)} is one file, which has no splits or subsets to choose from."
            raise Refusal(AVAILABLE.fail(message, fix="Remove `split` and `subset`, or name a folder."))
        return [path]
    return [path / name for name in choose(files_below(path), source, held_out, path / "README.md")]


def choose(names: Sequence[str], source: DataSource, held_out: bool, card: Path | None = None) -> list[str]:
    """The files of the source's split: as a dataset card declares them, or else by the words in their paths."""
    names = [name for name in names if name.lower().endswith(SUFFIXES) and Path(name).name not in _NOT_DATA]
    splits = _declared(card, source.subset, names) if card is not None and card.is_file() else {}
    if not splits:
        inside = [name for name in names if source.subset is None or source.subset in Path(name).parts[:-1]]
        keywords = _SPLITS | ({source.split: (source.split,)} if source.split and source.split not in _SPLITS else {})
        splits = {split: [name for name in inside if _mentions(name, words)] for split, words in keywords.items()}
        if not any(splits.values()) and source.split in (None, "train"):
            splits = {"validation" if held_out and not source.split else "train": inside}
    wanted = [source.split] if source.split else ["validation", "test"] if held_out else ["train"]
    if chosen := next((splits[split] for split in wanted if splits.get(split)), None):
        return chosen
    subset = f" in the subset {source.subset}" if source.subset else ""
    message = (
        f"{source.location} has no {listed(wanted)} files{subset}. Its data files: {listed(names, 'and') or 'none'}."
    )
    raise Refusal(AVAILABLE.fail(message, fix="Set `split` and `subset`, or name one file."))


def rows_of(files: Sequence[Path], columns: Mapping[str, str]) -> Iterator[tuple[Path, int, Row]]:
    """Every row with its place, its columns under TRL's names."""
    for path in files:
        for line, row in read_rows(path):
            if columns:
                if absent := [name for name in columns.values() if name not in row]:
                    message = f"`columns` names {listed(absent, 'and')}, and this row has only {listed(row, 'and')}."
                    raise Refusal(DATA_READS.fail(message, fix="Correct `columns`.", file=shown(path), line=line))
                kept = {name: value for name, value in row.items() if name not in columns.values()}
                row = kept | {ours: row[theirs] for ours, theirs in columns.items()}
            yield path, line, _from_sharegpt(row) if "conversations" in row else row


def survey(files: list[Path], source: DataSource) -> DataFacts:
    facts = DataFacts(files)
    for path, line, row in rows_of(files, source.columns):
        facts.rows += 1
        present = [name for name, value in row.items() if value is not None]
        facts.columns.update(present)
        shape = tuple(name for name in (*_CONVERSATIONS, "text", "input_ids") if name in present)
        conversations = [row[name] for name in _CONVERSATIONS if name in shape and not isinstance(row[name], str)]
        if conversations and not all(map(_is_conversation, conversations)):
            message = (
                "`prompt`, `completion` and `messages` hold text, or a list of messages with `role` and `content`."
            )
            raise Refusal(DATA_READS.fail(message, file=shown(path), line=line))
        facts.shapes.setdefault((shape, bool(conversations)), (path, line))
        if conversations and conversations[0][0]["role"] == "system" and facts.first_system_message is None:
            facts.first_system_message = (path, line)
    return facts


def _is_conversation(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


def _from_sharegpt(row: Row) -> Row:
    turns = row["conversations"]
    if "messages" in row or not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return row
    roles = {"human": "user", "gpt": "assistant"}
    messages = [
        {"role": roles.get(str(turn["from"]), turn["from"]), "content": turn.get("value")} if "from" in turn else turn
        for turn in turns
    ]
    return {name: value for name, value in row.items() if name != "conversations"} | {"messages": messages}


def _mentions(name: str, words: Sequence[str]) -> bool:
    return any(re.search(rf"(^|[/._ -]){re.escape(word)}($|[/._ \d-])", name, re.IGNORECASE) for word in words)


def _declared(card: Path, subset: str | None, names: Sequence[str]) -> dict[str, list[str]]:
    """The splits that a dataset card's front matter lists; nothing where it has none that can be read."""
    front = re.match(r"---\s*\n(.*?)\n---", card.read_text(encoding="utf-8-sig", errors="replace"), re.DOTALL)
    try:
        configs = {c["config_name"]: c for c in yaml.load(front[1] if front else "", yaml.BaseLoader)["configs"]}
        default = [name for name, c in configs.items() if name == "default" or c.get("default") or len(configs) == 1]
        if (subset or "".join(default[:1])) not in configs:
            message = f"The dataset has the subsets {listed(configs, 'and')}."
            raise Refusal(AVAILABLE.fail(message, fix="Set `subset` to one of them."))
        entries = configs[subset or default[0]]["data_files"]
        if isinstance(entries, str) or isinstance(entries[0], str):
            entries = [{"split": "train", "path": entries}]
        patterns = {e["split"]: [e["path"]] if isinstance(e["path"], str) else e["path"] for e in entries}
        return {split: [n for n in names if any(fnmatchcase(n, p) for p in globs)] for split, globs in patterns.items()}
    except (yaml.YAMLError, KeyError, TypeError, IndexError, AttributeError):
        return {}
