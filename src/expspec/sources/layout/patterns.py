"""The file patterns by which `datasets` finds splits, and its choice of one format. A test holds them to it."""

import functools
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import translate

from expspec.sources.readers.files import FORMATS, IMAGE_SUFFIXES

KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
FOREIGN = (".zip", ".tar", ".xml", ".h5", ".hdf5", ".lance", ".vortex", ".conll", ".conllu", ".geoparquet", ".gpq")
"""Formats of rows that `datasets` reads, and expspec does not."""

Splits = dict[str, list[str]]

_MEDIA = (*IMAGE_SUFFIXES, ".wav", ".mp3", ".flac", ".ogg", ".mp4", ".avi", ".mov", ".mkv", ".pdf", ".md", ".toml")
_KNOWN = {*FORMATS, *FOREIGN, *_MEDIA}
_PREFERRED = (".csv", ".json", ".jsonl", ".arrow", ".vortex", ".lance", ".parquet")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_IGNORED = {
    "README.md",
    "config.json",
    "dataset_info.json",
    "dataset_infos.json",
    "dummy_data.zip",
    "dataset_dict.json",
}
_SHARD = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*"
_APART = "[-._ 0-9]"
_IN_FOLDER_NAME = ("**/{word}/**", "**/{word}{apart}*/**", "**/*{apart}{word}/**", "**/*{apart}{word}{apart}*/**")
_IN_FILE_NAME = ("**/{word}{apart}*", "**/*{apart}{word}{apart}*")


def named_splits(names: Sequence[str]) -> Splits:
    """The files of each split, by the first of these that matches any: numbered shards, folder names, file names."""
    if shards := matching(names, f"data/*{_SHARD}"):
        found = (re.match(r"data/(.+?)-\d{5}-of-\d{5}", name) for name in shards)
        splits = sorted({match[1] for match in found if match})
        return {split: matching(shards, f"data/{split}{_SHARD}") for split in splits}
    for templates in (_IN_FOLDER_NAME, _IN_FILE_NAME):
        by_split = {split: _by_words(names, words, templates) for split, words in KEYWORDS.items()}
        if any(by_split.values()):
            return {split: files for split, files in by_split.items() if files}
    return {}


def _by_words(names: Sequence[str], words: Iterable[str], templates: Sequence[str]) -> list[str]:
    """A file that two patterns match is listed twice, and `datasets` reads it twice."""
    files = []
    for word in words:
        candidates = [name for name in names if word in name]
        for template in templates:
            files += matching(candidates, template.format(word=word, apart=_APART))
    return files


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that a glob matches, sorted. Hidden files, `__folders` and cards match only if it asks for them."""
    pattern = posixpath.normpath(pattern)
    ignored, special = _IGNORED - {posixpath.basename(pattern)}, _special_parts(pattern)
    matches = filter(_compiled(pattern).fullmatch, names)
    return sorted(
        name for name in matches if name.rpartition("/")[2] not in ignored and _special_parts(name) == special
    )


def _special_parts(path: str) -> tuple[int, int]:
    parts = path.split("/")
    return sum(part.startswith(".") for part in parts), sum(part.startswith("__") for part in parts[:-1])


@functools.lru_cache(maxsize=256)
def _compiled(pattern: str) -> re.Pattern[str]:
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    tokens = re.findall(r"\*\*/?|\[!?.[^\]]*\]|.", re.sub(r"\*{3,}", "**", pattern), re.DOTALL)
    pieces = (wildcards.get(token) or re.sub(r"\\[Zz]$", "", translate(token)) for token in tokens)
    return re.compile("".join(pieces), re.DOTALL)


def extensions(name: str) -> list[str]:
    """Every extension in a name. To `datasets`, `train.jsonl.bak` is JSON."""
    return [f".{part}" for part in name.rpartition("/")[2].split(".")[1:]]


def of_one_format(files: Sequence[str]) -> list[str]:
    """The files that `datasets` reads: those of the commonest format, and any zip archive."""
    known = [name for name in files if not _KNOWN.isdisjoint(extensions(name))]
    counts = Counter(
        (name.rpartition("/")[2] not in _METADATA, extension)
        for name in known
        for extension in map(str.lower, extensions(name))
        if extension in _KNOWN
    )
    if not counts:
        return []

    def rank(key: tuple[bool, str]) -> tuple[bool, int, int, str]:
        is_data, extension = key
        return is_data, counts[key], _PREFERRED.index(extension) if extension in _PREFERRED else -1, extension

    _, commonest = max(counts, key=rank)
    wanted = {commonest, ".zip", *(suffix for suffix, kind in FORMATS.items() if kind == FORMATS.get(commonest))}
    if commonest in IMAGE_SUFFIXES or commonest == ".zip":
        metadata = {name for name in known if name.rpartition("/")[2] in _METADATA}
        return [name for name in known if name in metadata or not wanted.isdisjoint(extensions(name))]
    return [name for name in known if not wanted.isdisjoint(extensions(name))]
