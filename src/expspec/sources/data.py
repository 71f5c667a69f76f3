"""Reading a dataset's rows, collecting statistics on them, and finding the image files that they name."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.hashing import files_below
from expspec.core.text import display_path, join_words
from expspec.sources.parts import lifted
from expspec.sources.rows import Row, read_rows
from expspec.sources.rules import AVAILABLE, DATA_READS
from expspec.sources.splits import choose
from expspec.spec.data import DataSource
from expspec.spec.pins import is_url

_CONVERSATIONS = ("prompt", "completion", "messages")
_TRAINED_ON = (*_CONVERSATIONS, "text", "input_ids")
_WITH_IMAGES = {"image", "images", *_CONVERSATIONS}
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")


@dataclass
class DataFacts:
    """Statistics from one pass over the rows, after `columns` renamed them.

    `shapes` maps each row format, such as ("prompt", "completion") or ("messages",) with a flag for conversations, to
    its first file and line. `columns` counts the non-null values of each column. `images` are the files that rows name.
    The longest prompt and row are in bytes of text. `image_parts` is true if any message has an image or video.
    """

    files: list[Path]
    rows: int = 0
    columns: Counter[str] = field(default_factory=Counter)
    shapes: dict[tuple[tuple[str, ...], bool], tuple[Path, int]] = field(default_factory=dict)
    first_system_message: tuple[Path, int] | None = None
    images: set[Path] = field(default_factory=set)
    longest_prompt: int = 0
    longest_row: int = 0
    image_parts: bool = False


def data_files(path: Path, source: DataSource, held_out: bool) -> list[Path]:
    if not path.is_dir():
        if source.split or source.subset:
            message = f"{display_path(path)} is one file, which has no splits or subsets to choose from."
            raise RuleViolation(AVAILABLE.fail(message, fix="Remove `split` and `subset`, or name a folder."))
        return [path]
    return [path / name for name in choose(files_below(path), source, held_out, path / "README.md")]


def rows_of(files: Sequence[Path], columns: Mapping[str, str]) -> Iterator[tuple[Path, int, Row]]:
    """Every row with its file and line, and its columns renamed to TRL's names."""
    for path in files:
        for line, row in read_rows(path):
            if columns:
                row = _renamed(row, columns, path, line)
            yield path, line, lifted(_from_sharegpt(row) if "conversations" in row else row)


def image_paths(data_file: Path, row: Row) -> list[Path]:
    """The files that a row names in `image` and `images`, in order, resolved against the data file's folder.

    Embedded images (Parquet bytes, `data:` URLs) are skipped. So is other text in these columns, such as the name of a
    container image: a value counts only if it has an image file extension or the file exists.
    """
    paths = []
    for name in _image_names(row):
        path = Path(os.path.normpath(data_file.parent / name.replace("\\", "/")))
        if not is_url(name) and (name.lower().endswith(_IMAGE_SUFFIXES) or os.path.isfile(path)):
            paths.append(path)
    return paths


def survey(files: list[Path], source: DataSource) -> DataFacts:
    """Collect statistics in one pass. Raises RuleViolation at the first row that cannot be trained on."""
    facts = DataFacts(files)
    layouts: Counter[tuple[str, ...]] = Counter()
    shapes: dict[tuple[str, ...], tuple[str, ...]] = {}
    for path, line, row in rows_of(files, source.columns):
        present = tuple(name for name in row if row[name] is not None) if None in row.values() else tuple(row)
        layouts[present] += 1
        if present not in shapes:
            shapes[present] = tuple(name for name in _TRAINED_ON if name in present)
        conversation = _first_conversation(row, path, line)
        facts.shapes.setdefault((shapes[present], conversation is not None), (path, line))
        if conversation and conversation[0]["role"] == "system" and facts.first_system_message is None:
            facts.first_system_message = (path, line)
        sizes = {name: _measure(row[name], facts) for name in shapes[present]}
        facts.longest_prompt = max(facts.longest_prompt, sizes.get("prompt", 0))
        facts.longest_row = max(facts.longest_row, sum(sizes.values()))
        if "image" in row or "images" in row:
            _collect_images(facts, source, row, path, line)
    for present, rows in layouts.items():
        facts.rows += rows
        facts.columns.update(dict.fromkeys(present, rows))
    return facts


def tally(files: list[Path], source: DataSource) -> DataFacts:
    """Collect only `rows` and `images`, which is all that pinning needs. Does not validate the rows."""
    facts = DataFacts(files)
    columns = {ours: theirs for ours, theirs in source.columns.items() if {ours, theirs} & _WITH_IMAGES}
    for path, line, row in rows_of(files, columns):
        facts.rows += 1
        if "image" in row or "images" in row:
            _collect_images(facts, source, row, path, line)
    return facts


def _renamed(row: Row, columns: Mapping[str, str], path: Path, line: int) -> Row:
    if absent := [name for name in columns.values() if name not in row]:
        message = f"`columns` names {join_words(absent, 'and')}, and this row has only {join_words(row, 'and')}."
        raise RuleViolation(DATA_READS.fail(message, fix="Correct `columns`.", file=display_path(path), line=line))
    kept = {name: value for name, value in row.items() if name not in columns.values()}
    return kept | {ours: row[theirs] for ours, theirs in columns.items()}


def _first_conversation(row: Row, path: Path, line: int) -> list[dict[str, Any]] | None:
    first = None
    for name in _CONVERSATIONS:
        value = row.get(name)
        if value is None or (isinstance(value, str) and name != "messages"):
            continue
        if not _is_conversation(value):
            text = "" if name == "messages" else "text, or "
            message = f"`{name}` must hold {text}a list of messages with `role` and `content`."
            raise RuleViolation(DATA_READS.fail(message, file=display_path(path), line=line))
        first = first or value
    return first


def _measure(value: Any, facts: DataFacts) -> int:
    """The bytes of text in a column's value, with 4 for a token id. Notes in `facts` if it holds an image."""
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, dict):
        facts.image_parts |= value.get("type") in ("image", "image_url", "video")
        return _measure(value.get("content") or value.get("text"), facts)
    if isinstance(value, list):
        return 4 * len(value) if value and isinstance(value[0], int) else sum(_measure(v, facts) for v in value)
    return 0


def _is_conversation(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


def _image_names(row: Row) -> Iterator[str]:
    for value in (row.get("image"), row.get("images")):
        for item in value if isinstance(value, list) else [value]:
            name = item.get("path") if isinstance(item, dict) and not item.get("bytes") else item
            if isinstance(name, str) and name and not name.startswith("data:"):
                yield name


def _collect_images(facts: DataFacts, source: DataSource, row: Row, path: Path, line: int) -> None:
    def violation(message: str, fix: str) -> RuleViolation:
        return RuleViolation(AVAILABLE.fail(message, fix=fix, file=display_path(path), line=line))

    for name in _image_names(row):
        if is_url(name) and name.partition("?")[0].lower().endswith(_IMAGE_SUFFIXES):
            raise violation(
                "This row names an image by its URL, which no pin covers.", "Download it, and name the file."
            )
    for image in image_paths(path, row):
        if image not in facts.images and not os.path.isfile(image):
            fix = "Give each image's path relative to the data file's folder."
            if source.path is None:
                fix = "Only the rows of a repository are fetched. Download it with its images, and pin it by `path`."
            raise violation(f"This row names the image {display_path(image)}, which does not exist.", fix)
        facts.images.add(image)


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
