"""Which files of a folder or repository make up a split: those that `datasets.load_dataset` reads, in its order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.text import join_words
from expspec.sources import hub
from expspec.sources.layout import patterns
from expspec.sources.layout.cards import Config, config_of
from expspec.sources.layout.keywords import by_keywords
from expspec.sources.layout.patterns import FOREIGN, KEYWORDS, Splits, extensions
from expspec.sources.layout.saved import require_whole, saved_splits
from expspec.sources.readers.files import FORMATS, format_of
from expspec.sources.rules import AVAILABLE, DATA_READS
from expspec.spec.data import DataSource

_MEDIA_ARCHIVE = re.compile(r"(image|img|photo|frame|video|audio)(s?/)?[^/]*\.(zip|tar)", re.IGNORECASE)
_WITH_ROWS = {*FORMATS, *FOREIGN, ".xlsx", ".xls", ".ods", ".avro", ".orc", ".feather", ".pkl", ".7z", ".rar", ".tgz"}


@dataclass(frozen=True)
class Split:
    """A split's files, in order. `matched` also has those of its files that are not read, such as other formats."""

    name: str
    files: list[str]
    matched: list[str]
    config: Config | None


def choose(names: Sequence[str], source: DataSource, held_out: bool, card: Path | None = None) -> list[str]:
    """The files of the source's split, in the order in which they are read."""
    return [name for whole in whole_splits(source) for name in find_split(names, whole, held_out, card).files]


def whole_splits(source: DataSource) -> list[DataSource]:
    """The source for each split that its `split` names, without the slices."""
    return [source.model_copy(update={"split": name}) for name in dict.fromkeys(part.name for part in source.slices)]


def find_split(names: Sequence[str], source: DataSource, held_out: bool, card: Path | None = None) -> Split:
    """Find the split as `datasets` does, and by keywords where that finds none. Raises RuleViolation if both fail."""
    names = all_names(names, source)
    config = config_of(card, source.subset)
    wanted = wanted_splits(source, held_out)
    if config is not None and config.patterns:
        for split in wanted:
            matched = config.files(names, split)
            if files := _without_copies(holding_rows(matched)):
                return _readable(Split(split, files, matched, config), matched, source)
        raise _no_such_split(source, wanted, f"splits: {join_words(config.patterns, 'and')}")
    folder, subset = (config.folder, None) if config else _subset_folder(names, source.subset)
    inner, prefix = hub.below(names, folder), f"{folder}/" if folder else ""
    saved = {} if subset else saved_splits(inner)
    splits = {} if subset else saved or patterns.named_splits(inner)
    for split in wanted:
        if saved:
            is_lone = "state.json" in inner and not source.split
            matched = files = saved.get("train" if is_lone else split, [])
            require_whole(files)
        else:
            is_whole = split == "train" and not splits and not subset
            matched = patterns.matching(inner, "**") if is_whole else splits.get(split, [])
            files = holding_rows(patterns.of_one_format(matched))
            if not files:
                matched = _by_keywords(inner, split, subset, splits, or_all=split == "train" or not source.split)
                files = _without_copies(matched)
        if files:
            files, matched = [prefix + name for name in files], [prefix + name for name in matched]
            return _readable(Split(split, files, matched, config), names, source)
    if named := [split for split, files in splits.items() if holding_rows(files)]:
        raise _no_such_split(source, wanted, f"splits: {join_words(named, 'and')}")
    raise _no_such_split(source, wanted, f"data files: {join_words(holding_rows(names), 'and') or 'none'}")


def wanted_splits(source: DataSource, held_out: bool) -> list[str]:
    """The names that the source's split may have, best first."""
    if source.split:
        return [source.split]
    return ["validation", "test"] if held_out else ["train"]


def all_names(names: Sequence[str], source: DataSource) -> Sequence[str]:
    """For a Hub source, the commit's own list of files, since what else the cache holds must not sway the choice."""
    listing = hub.known_files(source.repo, source.revision or "", source.repo_type) if source.repo else None
    return names if listing is None else hub.below(listing, source.file)


def is_whole_series(names: Sequence[str]) -> bool:
    """Whether these are a complete set of numbered shards, such as `train-00001-of-00003.parquet`."""
    series: dict[tuple[str, int], set[str]] = {}
    for name in names:
        shard = re.fullmatch(r"(.*?)(\d+)-of-(\d+)[^/]*", name)
        if shard is None:
            return False
        series.setdefault((shard[1], int(shard[3])), set()).add(shard[2])
    return all(len(numbers) == total for (_, total), numbers in series.items())


def stem_of(name: str) -> str:
    """A file's path up to the extension that gives its format, which its copies in other formats share."""
    found = re.match(rf"(.*?)({'|'.join(map(re.escape, _WITH_ROWS))})(\.[^/]*)?$", name, re.IGNORECASE)
    return found[1] if found else name.rpartition(".")[0]


def _subset_folder(names: Sequence[str], subset: str | None) -> tuple[str, str | None]:
    """Without `configs`, a subset is a folder. Returns it, or else the subset, to be looked for at any depth."""
    if subset is None:
        return "", None
    if hub.below(names, subset):
        return subset, None
    return "", None if subset == "default" else subset


def holding_rows(names: Sequence[str]) -> list[str]:
    """The files that hold rows, readable or not, as opposed to images, archives of images and documents."""
    return [
        name
        for name in names
        if not _WITH_ROWS.isdisjoint(extensions(name.lower())) and not _MEDIA_ARCHIVE.search(name)
    ]


def _without_copies(files: list[str]) -> list[str]:
    """Of a mix of formats, all but text files and those that repeat a file of the commonest format."""
    tables = [name for name in files if format_of(name) != "text"] or files
    commonest = set(patterns.of_one_format(tables))
    stems = set(map(stem_of, commonest))
    return [name for name in tables if name in commonest or stem_of(name) not in stems]


def _by_keywords(names: Sequence[str], split: str, subset: str | None, splits: Splits, *, or_all: bool) -> list[str]:
    """Files by keywords, but for those that `datasets` puts in another split."""
    visible = holding_rows(patterns.matching(names, "**"))
    tables = [name for name in visible if format_of(name) not in (None, "text")]
    files = by_keywords(tables or visible, split, subset, or_all=or_all)
    if split not in KEYWORDS:
        return files
    taken = {name for other in KEYWORDS if other != split for name in splits.get(other, ())}
    files = [name for name in files if name not in taken]
    spanned = [other for other, theirs in splits.items() if not set(theirs).isdisjoint(files)]
    return files if len(spanned) <= 1 else []


def _readable(split: Split, beside: Sequence[str], source: DataSource) -> Split:
    """Refuse a split if one of its files has no reader, or a further shard of it among the files `beside` has none."""
    stems = set(map(stem_of, split.files))
    series = {re.sub(r"\d+", "0", stem) for stem in stems}
    others = {name: stem_of(name) for name in holding_rows(beside) if format_of(name) is None}
    shards = [name for name, stem in others.items() if stem not in stems and re.sub(r"\d+", "0", stem) in series]
    if unreadable := [name for name in dict.fromkeys(split.files + shards) if format_of(name) is None]:
        message = (
            f"The {split.name} split of {source.location} includes {join_words(unreadable, 'and')}, which cannot be "
            f"read: the formats are {join_words(FORMATS, 'and')}, plain or compressed."
        )
        fix = "Unpack, convert or remove what cannot be read, or name one file with `path` or `file`."
        raise RuleViolation(DATA_READS.fail(message, fix=fix))
    return split


def _no_such_split(source: DataSource, wanted: Sequence[str], found: str) -> RuleViolation:
    subset = f" in the subset {source.subset}" if source.subset else ""
    message = f"{source.location} has no {join_words(wanted)} files{subset}. Its {found}."
    return RuleViolation(AVAILABLE.fail(message, fix="Set `split` and `subset`, or name one file."))
