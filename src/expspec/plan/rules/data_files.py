"""Warnings about the files that make up a split: those left out or read twice, and those that a release changed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.hashing import files_below
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words, pluralize
from expspec.plan.context import ValidationContext, check
from expspec.sources.datasets import is_held_out
from expspec.sources.layout.keywords import by_keywords, mentions
from expspec.sources.layout.patterns import KEYWORDS
from expspec.sources.readers.files import format_of
from expspec.sources.readers.tables import count_repeated_headers
from expspec.sources.rules import PIN_HOLDS
from expspec.sources.splits import Split, all_names, find_split, holding_rows, stem_of, wanted_splits, whole_splits
from expspec.spec.data import DataSource

SPLIT_AS_MEANT = Rule(
    "split-files-as-meant",
    reason="A split has the files that `datasets.load_dataset` reads. Its patterns can leave a file out, read one "
    "twice, or take a test file for training data, all without a word.",
    fix="Rename or move the files, list them under `configs` in the folder's README.md, or name one file.",
)
SPLIT_UNCHANGED = Rule(
    "split-files-unchanged",
    reason="Earlier releases of expspec chose a split's files by keywords alone, and read a CSV file's repeated header "
    "as a row. A spec from then keeps its digest, but may now train on other rows.",
    fix="If these rows are the ones meant, run `expspec pin --update` on the spec.",
)

_EARLIER_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


@check
def split_files(context: ValidationContext) -> Iterator[Finding]:
    failed = [f.field or "" for f in context.inputs.findings if f.rule == PIN_HOLDS.id and f.status == "fail"]
    for field, source in context.contract.pinned.items():
        if not isinstance(source, DataSource) or field not in context.inputs.files:
            continue
        path, files = context.inputs.paths[field], context.inputs.files[field]
        if f"{field}.rows" in failed:
            yield from _repeated_headers(field, source, files)
        if not path.is_dir():
            continue
        names, held_out = all_names(files_below(path), source), is_held_out(field)
        splits = [find_split(names, whole, held_out, path / "README.md") for whole in whole_splits(source)]
        yield from (SPLIT_AS_MEANT.warn(message, field=field) for split in splits for message in _surprises(split))
        if source.is_shaped or context.spec.data.holdout:  # no earlier release had such a spec
            continue
        (split,) = splits
        earlier = _earlier_files(names, source, held_out, split)
        if not earlier or earlier == split.files:
            continue
        message = f"Earlier releases of expspec {_difference(earlier, split)}. It now follows `datasets.load_dataset`."
        if sorted(earlier) == sorted(split.files):
            fix = "Nothing for a new experiment. A run from an earlier release will not be repeated bit for bit."
            yield SPLIT_UNCHANGED.warn(message, fix=fix, field=field)
        elif f"{field}.rows" in failed or (f"{field}.sha256" in failed and source.path is None):
            yield SPLIT_UNCHANGED.warn(message, field=field)
        elif source.rows is None and (source.sha256 is None or source.path is not None):
            fix = f"If these files are the ones meant, add `rows: {context.inputs.data[field].rows}` to the source."
            yield SPLIT_UNCHANGED.warn(message, fix=fix, field=field)


def _surprises(split: Split) -> Iterator[str]:
    if twice := [name for name, times in Counter(split.files).items() if times > 1]:
        yield f"The {split.name} split reads {join_words(twice, 'and')} more than once, as `load_dataset` does."
    if split.config and split.config.options:
        options = join_words((f"`{name}`" for name in split.config.options), "and")
        yield f"The dataset card sets {options}, which `load_dataset` applies and expspec does not."
    if split.config and split.config.patterns:
        return
    stems = set(map(stem_of, split.files))
    if left := [
        name for name in holding_rows(split.matched) if stem_of(name) not in stems and format_of(name) != "text"
    ]:
        yield f"The {split.name} split leaves out {join_words(left, 'and')}: `load_dataset` reads one format only."
    if split.name == "train":
        held_out = [other for other in KEYWORDS if other != "train"]
        stray = [n for n in split.files if not mentions(n, "train") and any(mentions(n, other) for other in held_out)]
        if stray and any(mentions(name, "train") for name in split.files):
            yield f"The train split includes {join_words(stray, 'and')}: `load_dataset` knows only lower-case splits."


def _earlier_files(names: Sequence[str], source: DataSource, held_out: bool, split: Split) -> list[str]:
    """The files that releases before the rules of `datasets` chose. Empty if they refused the source."""
    if split.config and split.config.patterns:
        return sorted({name for name in split.matched if name.lower().endswith(_EARLIER_SUFFIXES)})
    names = [name for name in names if name.lower().endswith(_EARLIER_SUFFIXES)]
    or_all = source.split in (None, "train")
    found = (by_keywords(names, name, source.subset, or_all=or_all) for name in wanted_splits(source, held_out))
    return next(filter(None, found), [])


def _difference(earlier: list[str], split: Split) -> str:
    before, now = Counter(earlier), Counter(split.files)
    changes = []
    if dropped := before - now:
        changes.append(f"also read {join_words(dropped, 'and')}")
    if added := [name for name in now if name not in before]:
        changes.append(f"left out {join_words(added, 'and')}")
    if not changes:
        changes.append("read each file once" if before != now else f"read {join_words(earlier, 'and')} in that order")
    return f"{', and '.join(changes)} for the {split.name} split"


def _repeated_headers(field: str, source: DataSource, files: Sequence[Path]) -> Iterator[Finding]:
    for file in files:
        if format_of(file.name) == "csv" and (repeats := count_repeated_headers(file, source.encoding)):
            lines = pluralize(repeats, "line")
            message = f"{display_path(file)} repeats its header on {lines}, which earlier releases counted as rows."
            yield SPLIT_UNCHANGED.warn(message, field=field)
