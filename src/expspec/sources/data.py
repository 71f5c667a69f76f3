"""Statistics on a dataset's rows, for the validation rules."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.cache import remembered
from expspec.core.errors import RuleViolation
from expspec.core.text import display_path
from expspec.sources.parts import CONVERSATIONS
from expspec.sources.row_formats import TRAINED_ON, is_untrained
from expspec.sources.row_store import Located, encoded
from expspec.sources.rows import Row
from expspec.sources.rules import DATA_READS
from expspec.sources.selection import Selection
from expspec.sources.tally import collect_images
from expspec.sources.unused_text import UnusedText

Place = tuple[Path, int]


@dataclass
class DataFacts:
    """Statistics from one pass over the rows of `parts`, which are several only for `data.holdout` of a mixture.

    `shapes` maps each row format, such as ("prompt", "completion") or ("messages",) with a flag for conversations, to
    its first file and line. `columns` counts the non-null values of each column. `images` are the files that rows name.
    The longest prompt and row are in bytes of text. `image_parts` is true if any message has an image or video.
    `unused` has a row for each text column that the trained columns leave out. `sha256` is the hash of the rows, if
    they differ from those in the files.
    """

    parts: Sequence[Selection]
    rows: int = 0
    columns: Counter[str] = field(default_factory=Counter)
    shapes: dict[tuple[tuple[str, ...], bool], Place] = field(default_factory=dict)
    first_system_message: Place | None = None
    first_untrained_turn: Place | None = None
    unused: dict[str, Place] = field(default_factory=dict)
    images: set[Path] = field(default_factory=set)
    longest_prompt: int = 0
    longest_row: int = 0
    image_parts: bool = False
    sha256: str | None = None

    @property
    def files(self) -> list[Path]:
        return [file for part in self.parts for file in part.files]

    def read(self) -> Iterator[Located]:
        """Stream the rows again."""
        return itertools.chain.from_iterable(self.parts)


def survey(parts: Sequence[Selection]) -> DataFacts:
    """Collect statistics in one pass. Raises RuleViolation at the first row that cannot be trained on."""
    what, files = ["survey", [part.identity for part in parts]], DataFacts(parts).files
    # Image files can appear and vanish while the data files stay the same.
    found = remembered(what, files, lambda: _to_json(_surveyed(parts)), keep=lambda found: not found["images"])
    return _from_json(found, parts)


def _surveyed(parts: Sequence[Selection]) -> DataFacts:
    facts, unused = DataFacts(parts), UnusedText()
    digest = hashlib.sha256() if any(p.source.is_shaped or p.held_out or p.is_holdout for p in parts) else None
    layouts: Counter[tuple[str, ...]] = Counter()
    shapes: dict[tuple[str, ...], tuple[str, ...]] = {}
    for part in parts:
        for path, line, row in part:
            present = tuple(name for name in row if row[name] is not None) if None in row.values() else tuple(row)
            layouts[present] += 1
            if present not in shapes:
                shapes[present] = tuple(name for name in TRAINED_ON if name in present)
            _add_row(facts, row, shapes[present], path, line)
            if len(present) > len(shapes[present]):
                unused.add(row, (path, line))
            if "image" in row or "images" in row:
                collect_images(facts.images, part.source, row, path, line)
            if digest:
                digest.update(encoded(row))
    for present, rows in layouts.items():
        facts.rows += rows
        facts.columns.update(dict.fromkeys(present, rows))
    facts.unused, facts.sha256 = unused.columns(), digest.hexdigest() if digest else None
    return facts


def _add_row(facts: DataFacts, row: Row, shape: tuple[str, ...], path: Path, line: int) -> None:
    conversation = _first_conversation(row, path, line)
    facts.shapes.setdefault((shape, conversation is not None), (path, line))
    if conversation and conversation[0]["role"] == "system" and facts.first_system_message is None:
        facts.first_system_message = (path, line)
    sizes = {name: _measure(row[name], facts, (path, line)) for name in shape}
    facts.longest_prompt = max(facts.longest_prompt, sizes.get("prompt", 0))
    facts.longest_row = max(facts.longest_row, sum(sizes.values()))


def _first_conversation(row: Row, path: Path, line: int) -> list[dict[str, Any]] | None:
    first = None
    for name in CONVERSATIONS:
        value = row.get(name)
        if value is None or (isinstance(value, str) and name != "messages"):
            continue
        if not _is_conversation(value):
            text = "" if name == "messages" else "text, or "
            message = f"`{name}` must hold {text}a list of messages with `role` and `content`."
            raise RuleViolation(DATA_READS.fail(message, file=display_path(path), line=line))
        first = first or value
    return first


def _measure(value: Any, facts: DataFacts, place: Place) -> int:
    """The bytes of text in a column's value, with 4 for a token id. Notes in `facts` what its messages hold."""
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, dict):
        facts.image_parts |= value.get("type") in ("image", "image_url", "video")
        if "weight" in value and facts.first_untrained_turn is None and is_untrained(value):
            facts.first_untrained_turn = place
        return _measure(value.get("content") or value.get("text"), facts, place)
    if isinstance(value, list):
        return 4 * len(value) if value and isinstance(value[0], int) else sum(_measure(v, facts, place) for v in value)
    return 0


def _is_conversation(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


def _to_json(facts: DataFacts) -> dict[str, Any]:
    def text(place: Place | None) -> tuple[str, int] | None:
        return place and (str(place[0]), place[1])

    return {name: value for name, value in vars(facts).items() if name != "parts"} | {
        "shapes": [(*shape, text(place)) for shape, place in facts.shapes.items()],
        "first_system_message": text(facts.first_system_message),
        "first_untrained_turn": text(facts.first_untrained_turn),
        "unused": {name: text(place) for name, place in facts.unused.items()},
        "images": list(facts.images),
    }


def _from_json(found: dict[str, Any], parts: Sequence[Selection]) -> DataFacts:
    def place(text: Any) -> Any:
        return text and (Path(text[0]), text[1])

    typed = {
        "columns": Counter(found["columns"]),
        "shapes": {(tuple(columns), is_chat): place(first) for columns, is_chat, first in found["shapes"]},
        "first_system_message": place(found["first_system_message"]),
        "first_untrained_turn": place(found["first_untrained_turn"]),
        "unused": {name: place(first) for name, first in found["unused"].items()},
        "images": set(found["images"]),
    }
    return DataFacts(parts, **found | typed)
