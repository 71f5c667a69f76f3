"""What a dataset's pin covers: its files, their rows, and the image files that the rows name."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expspec.core.cache import remembered
from expspec.core.errors import RuleViolation
from expspec.core.hashing import files_below
from expspec.core.text import display_path
from expspec.sources.parts import CONVERSATIONS
from expspec.sources.readers.files import IMAGE_SUFFIXES
from expspec.sources.row_formats import Formats
from expspec.sources.rows import Row
from expspec.sources.rules import AVAILABLE
from expspec.sources.selection import file_rows, renamed
from expspec.sources.splits import choose
from expspec.spec.data import DataSource
from expspec.spec.pins import is_url

_WITH_IMAGES = {"image", "images", *CONVERSATIONS}


@dataclass(frozen=True)
class Tally:
    """The number of rows in all and in each file, and the columns and image files of all rows, before any shaping."""

    rows: int
    counts: dict[Path, int]
    columns: tuple[str, ...]
    images: set[Path]


def data_files(path: Path, source: DataSource, held_out: bool) -> list[Path]:
    """The files of every split that the source names. A single file is the split `train`, as in `datasets`."""
    if not path.is_dir():
        if source.subset or any(part.name not in (None, "train") for part in source.slices):
            message = f"{display_path(path)} is one file, which has no splits or subsets to choose from."
            fix = "Remove `split` and `subset`, or name a folder. To slice the file, write `split: train[:100]`."
            raise RuleViolation(AVAILABLE.fail(message, fix=fix))
        return [path]
    return [path / name for name in choose(files_below(path), source, held_out, path / "README.md")]


def tally(files: Sequence[Path], source: DataSource) -> Tally:
    """Read the files without validating their rows."""
    what = ["tally", source.model_dump(include={"columns", "encoding"}), source.is_shaped]
    distinct = list(dict.fromkeys(files))
    found = remembered(what, distinct, lambda: _tallied(distinct, source), keep=lambda found: not found["images"])
    counts = dict(zip(distinct, found["counts"], strict=True))
    return Tally(sum(counts[file] for file in files), counts, tuple(found["columns"]), set(found["images"]))


def _tallied(files: Sequence[Path], source: DataSource) -> dict[str, Any]:
    counts, formats = dict.fromkeys(files, 0), Formats()
    columns: Row = {}
    images: set[Path] = set()
    renames = {ours: theirs for ours, theirs in source.columns.items() if {ours, theirs} & _WITH_IMAGES}
    is_shaped = source.is_shaped
    for path, line, row in file_rows(files, source):
        counts[path] += 1
        columns |= row
        if renames:  # `map` and `template` may add the columns that `columns` names
            present = {ours: theirs for ours, theirs in renames.items() if theirs in row or not is_shaped}
            row = renamed(row, present, path, line)
        with contextlib.suppress(ValueError):
            row = formats.converted(row)
        if "image" in row or "images" in row:
            collect_images(images, source, row, path, line)
    return {"counts": [counts[file] for file in files], "columns": list(columns), "images": list(images)}


def image_paths(data_file: Path, row: Row) -> list[Path]:
    """The files that a row names in `image` and `images`, in order, resolved against the data file's folder.

    Embedded images (Parquet bytes, `data:` URLs) are skipped. So is other text in these columns, such as the name of a
    container image: a value counts only if it has an image file extension or the file exists.
    """
    paths = []
    for name in _image_names(row):
        path = Path(os.path.normpath(data_file.parent / name.replace("\\", "/")))
        if not is_url(name) and (name.lower().endswith(IMAGE_SUFFIXES) or os.path.isfile(path)):
            paths.append(path)
    return paths


def _image_names(row: Row) -> Iterator[str]:
    for value in (row.get("image"), row.get("images")):
        for item in value if isinstance(value, list) else [value]:
            name = item.get("path") if isinstance(item, dict) and not item.get("bytes") else item
            if isinstance(name, str) and name and not name.startswith("data:"):
                yield name


def collect_images(images: set[Path], source: DataSource, row: Row, path: Path, line: int) -> None:
    def violation(message: str, fix: str) -> RuleViolation:
        return RuleViolation(AVAILABLE.fail(message, fix=fix, file=display_path(path), line=line))

    for name in _image_names(row):
        if is_url(name) and name.partition("?")[0].lower().endswith(IMAGE_SUFFIXES):
            raise violation(
                "This row names an image by its URL, which no pin covers.", "Download it, and name the file."
            )
    for image in image_paths(path, row):
        if image not in images and not os.path.isfile(image):
            fix = "Give each image's path relative to the data file's folder."
            if source.path is None:
                fix = "Only images that a repository's own rows name are fetched. Download it, and pin its `path`."
            raise violation(f"This row names the image {display_path(image)}, which does not exist.", fix)
        images.add(image)
