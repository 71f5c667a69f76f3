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
from expspec.sources.rules import DATA_READS
from expspec.sources.sample import EMPTY_ANSWER, END_OF_REASONING, REASONING_KEYS, RowSample, Sampler, kind_of
from expspec.sources.selection import Selection
from expspec.sources.tally import collect_images
from expspec.sources.unused_text import UnusedText

Place = tuple[Path, int]

_BESIDE_CONTENT = (*REASONING_KEYS, "tool_calls")


@dataclass
class DataFacts:
    """Statistics from one pass over the rows of `parts`, which are several only for `data.holdout` of a mixture.

    `shapes` maps each row format, such as ("prompt", "completion") or ("messages",) with a flag for conversations, to
    its first file and line. `columns` counts the non-null values of each column. `images` are the files that rows name.
    The longest prompt and row are in bytes of text. `image_parts` is true if any message has an image or video.
    `unused` has a row for each text column that the trained columns leave out. `sha256` is the hash of the rows, if
    they differ from those in the files. `sample` has the rows that validation renders.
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
    sample: RowSample = field(default_factory=RowSample)

    @property
    def files(self) -> list[Path]:
        return [file for part in self.parts for file in part.files]

    @property
    def has_images(self) -> bool:
        return bool(self.image_parts or self.columns["image"] or self.columns["images"])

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
    facts, unused, sampler = DataFacts(parts), UnusedText(), Sampler()
    digest = hashlib.sha256() if any(p.source.is_shaped or p.held_out or p.is_holdout for p in parts) else None
    layouts: Counter[tuple[str, ...]] = Counter()
    shapes: dict[tuple[str, ...], tuple[str, ...]] = {}
    for part in parts:
        for located in part:
            path, line, row = located
            present = tuple(name for name in row if row[name] is not None) if None in row.values() else tuple(row)
            layouts[present] += 1
            if present not in shapes:
                shapes[present] = tuple(name for name in TRAINED_ON if name in present)
            _add_row(facts, sampler, located, shapes[present])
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
    facts.sample = sampler.result()
    return facts


def _add_row(facts: DataFacts, sampler: Sampler, located: Located, shape: tuple[str, ...]) -> None:
    """This runs for every row, so it avoids calls and generators."""
    row, place = located[2], located[:2]
    first_role, total, prompt, unmeasured = None, 0, 0, 0
    turns: list[tuple[str, ...]] = []
    for name in shape:
        value, kinds = row[name], [name]
        if name in CONVERSATIONS and (name == "messages" or not isinstance(value, str)):
            if not (value and isinstance(value, list)):
                raise _no_conversation(name, place)
            size = 0
            for message in value:
                if not (isinstance(message, dict) and "role" in message):
                    raise _no_conversation(name, place)
                role, text = message["role"], message.get("content", "")
                is_plain = len(message) == 2 and type(role) is type(text) is str and text and not text.isspace()
                if is_plain and END_OF_REASONING not in text:
                    size += len(text) if text.isascii() else len(text.encode(errors="replace"))
                    kinds.append(role)
                else:
                    size += _measure(message, facts, place)
                    unmeasured += sum(len(str(message.get(key) or "")) for key in _BESIDE_CONTENT)
                    kinds.append(kind_of(message))
            if first_role is None:
                first_role = str(value[0]["role"])
        else:
            size = _measure(value, facts, place)
            if name == "completion" and not value.strip():
                kinds.append(EMPTY_ANSWER)
            elif name == "input_ids":
                sampler.add_token_ids(located, value)
        turns.append(tuple(kinds))
        total += size
        if name == "prompt":
            prompt = size
    if tools := row.get("tools"):
        turns.append(("tools", type(tools).__name__))
        unmeasured += len(str(tools))
    if isinstance(options := row.get("chat_template_kwargs"), dict):
        turns.append(("options", *(f"{key}={value is True}" for key, value in options.items())))
    facts.shapes.setdefault((shape, first_role is not None), place)
    if first_role == "system" and facts.first_system_message is None:
        facts.first_system_message = place
    if prompt > facts.longest_prompt:
        facts.longest_prompt = prompt
    if total > facts.longest_row:
        facts.longest_row = total
    sampler.add(located, tuple(turns), total + unmeasured, prompt)


def _no_conversation(name: str, place: Place) -> RuleViolation:
    text = "" if name == "messages" else "text, or "
    message = f"`{name}` must hold {text}a list of messages with `role` and `content`."
    return RuleViolation(DATA_READS.fail(message, file=display_path(place[0]), line=place[1]))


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


def _to_json(facts: DataFacts) -> dict[str, Any]:
    def text(place: Place | None) -> tuple[str, int] | None:
        return place and (str(place[0]), place[1])

    return {name: value for name, value in vars(facts).items() if name != "parts"} | {
        "shapes": [(*shape, text(place)) for shape, place in facts.shapes.items()],
        "first_system_message": text(facts.first_system_message),
        "first_untrained_turn": text(facts.first_untrained_turn),
        "unused": {name: text(place) for name, place in facts.unused.items()},
        "images": list(facts.images),
        "sample": facts.sample.to_json(facts.files),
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
        "sample": RowSample.from_json(found["sample"], DataFacts(parts).files),
    }
    return DataFacts(parts, **found | typed)
