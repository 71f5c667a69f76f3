"""Finding held-out rows in the training data, by their question and by a group key."""

import functools
import hashlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.hashing import sha256_file
from expspec.core.jsonio import canonical
from expspec.features.evaluation.heldout import label_of, normalised, question_and_answer, text_of
from expspec.sources.data import Place
from expspec.sources.row_store import Located
from expspec.sources.rows import Row
from expspec.sources.tally import image_paths

_CONTENT = ("prompt", "completion", "messages", "image", "images")


@dataclass
class Overlap:
    """For each held-out row that leaks, the first training row that it duplicates.

    `by_question` are the rows whose question is trained on with several answers, none of them the row's own.
    """

    by_content: dict[Place, Place] = field(default_factory=dict)
    by_group: dict[Place, Place] = field(default_factory=dict)
    by_question: dict[Place, Place] = field(default_factory=dict)
    groups: set[str] = field(default_factory=set)


@dataclass
class _HeldOutRow:
    """A held-out row, and the first training row for each answer to its question."""

    place: Place
    system: str
    answer: str
    answers: dict[str, Place] = field(default_factory=dict)

    @property
    def leak(self) -> Place | None:
        """The training row that leaks this one.

        A question with many answers in training, such as "Write a poem", leaks only together with its answer.
        """
        if self.answer in self.answers:
            return self.answers[self.answer]
        is_open_ended = self.answer and len(self.answers) > 1
        return None if is_open_ended else next(iter(self.answers.values()), None)


def find_overlap(
    held_out: Iterable[Located], training: Iterable[Located], group: str | None, labels: Collection[str] | None
) -> Overlap:
    """Find the overlap in one pass over each side. Only the held-out rows are kept in memory.

    With `labels`, as with an environment, every other column is part of a row's task.
    """
    index: dict[bytes, dict[str, list[_HeldOutRow]]] = {}
    groups: dict[str | None, list[Place]] = {}
    file_hash = functools.cache(sha256_file)

    def context(path: Path, row: Row) -> str:
        images = [file_hash(image) for image in image_paths(path, row)] or _embedded_image_hashes(row)
        rest = (
            {} if labels is None else {k: v for k, v in row.items() if k not in (*_CONTENT, *labels) and v is not None}
        )
        return normalised(canonical([images, rest]))

    for path, line, row in held_out:
        *_, (key, system, answer) = _questions(row)
        index.setdefault(key, {}).setdefault(context(path, row), []).append(_HeldOutRow((path, line), system, answer))
        groups.setdefault(label_of(row.get(group or "")), []).append((path, line))
    groups.pop(None, None)

    overlap = Overlap()
    for path, line, row in training:
        for key, system, answer in _questions(row):
            for candidate in index[key].get(context(path, row), ()) if key in index else ():
                if system == candidate.system or not (system and candidate.system):
                    _add_answer(candidate, answer, (path, line))
        if groups and (name := label_of(row.get(group or ""))) in groups:
            overlap.groups.add(str(name))
            overlap.by_group |= dict.fromkeys(groups.pop(name), (path, line))
    candidates = [candidate for contexts in index.values() for same in contexts.values() for candidate in same]
    overlap.by_question = {c.place: next(iter(c.answers.values())) for c in candidates if c.answers and not c.leak}
    overlap.by_content = {candidate.place: leak for candidate in candidates if (leak := candidate.leak)}
    return overlap


def _add_answer(candidate: _HeldOutRow, answer: str, place: Place) -> None:
    if len(candidate.answers) < 2 or answer == candidate.answer:
        candidate.answers.setdefault(answer, place)


def _questions(row: Row) -> Iterator[tuple[bytes, str, str]]:
    """A key, the system message and the answer, for each assistant turn of a row; the row's own question is last."""
    question, answer = question_and_answer(row)
    if question is None:
        question = row.get("text") or row.get("input_ids") or answer or ""
    turns = question if isinstance(question, list) and isinstance(question[0], dict) else [{"content": question}]
    key, system = hashlib.blake2b(digest_size=16), ""
    for turn in turns:
        text = normalised(_turn_text(turn))
        if turn.get("role") == "system":
            system += text
            continue
        if turn.get("role") == "assistant":
            yield key.digest(), system, text
        key.update(text.encode(errors="surrogatepass") + b"\0")
    yield key.digest(), system, normalised(text_of(answer))


def _turn_text(turn: dict[str, Any]) -> str:
    """A turn's text, with its tool calls and whatever its other parts name."""
    content = turn.get("content")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    named = [value for part in parts for name, value in part.items() if name not in ("type", "text") and value]
    rest = [*named, *(turn.get("tool_calls") or [])]
    return text_of(content) + (canonical(rest) if rest else "")


def _embedded_image_hashes(row: Row) -> list[str]:
    images = row.get("images") or row.get("image") or []
    contents = (
        i.get("bytes") if isinstance(i, dict) else i for i in (images if isinstance(images, list) else [images])
    )
    return [hashlib.sha256(c if isinstance(c, bytes) else ascii(c).encode()).hexdigest() for c in contents]
