"""Finding the sequences of a batch in the tokenized dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset

from expspec.sources.turn_weights import IGNORED


@dataclass(frozen=True)
class Tokens:
    """One sequence. `predicted` leaves out its first token, which nothing predicts."""

    ids: np.ndarray
    predicted: np.ndarray

    @classmethod
    def of(cls, ids: Any, labels: Any) -> "Tokens":
        ids, labels = np.asarray(ids, np.int64), np.asarray(labels, np.int64)
        return cls(ids, labels[1:])

    @property
    def supervised(self) -> int:
        return int(np.count_nonzero(self.predicted != IGNORED))

    def has_labels_of(self, other: "Tokens") -> bool:
        return bool(np.array_equal(self.predicted, other.predicted))


def sequences_of(batch: Any, pad_id: int | None) -> list[Tokens]:
    """The sequences of an SFT batch, without padding. A packed row is divided where its positions start again."""
    ids, labels = (batch[name].cpu().numpy() for name in ("input_ids", "labels"))
    if "attention_mask" in batch:
        real = batch["attention_mask"].cpu().numpy().astype(bool)
        return [Tokens.of(ids[row][kept], labels[row][kept]) for row, kept in enumerate(real) if kept.any()]
    starts = np.flatnonzero(batch["position_ids"].cpu().numpy().ravel() == 0)[1:]
    found = map(Tokens.of, np.split(ids.ravel(), starts), np.split(labels.ravel(), starts))
    return [tokens for tokens in found if len(tokens.ids) and (tokens.supervised or (tokens.ids != pad_id).any())]


def look_up(dataset: Dataset, wanted: Sequence[Tokens], *, unpack: bool) -> list[tuple[int, Tokens] | None]:
    """For each sequence, a row that has its ids and if possible its labels, with that row's number before shuffling.

    With `unpack`, each packed row counts as the rows that it was made of.
    """
    found: list[tuple[int, Tokens] | None] = [None] * len(wanted)
    missing = set(range(len(wanted)))
    by_ids: dict[bytes, list[int]] = {}
    for index, tokens in enumerate(wanted):
        by_ids.setdefault(tokens.ids.tobytes(), []).append(index)
    keys = [_key(len(tokens.ids), tokens.ids[len(tokens.ids) // 2]) for tokens in wanted]
    for number, tokens in _candidates(dataset, keys, unpack):
        for index in missing.intersection(by_ids.get(tokens.ids.tobytes(), ())):
            found[index] = (number, tokens)
            missing -= {index} if tokens.has_labels_of(wanted[index]) else set()
        if not missing:
            break
    return found


def _key(length: Any, middle_token: Any) -> Any:
    return np.int64(length) << 32 | np.int64(middle_token)


def _candidates(dataset: Dataset, keys: list[int], unpack: bool) -> Iterator[tuple[int, Tokens]]:
    """The sequences with one of these lengths and middle tokens. Little else of the memory-mapped table is read."""
    first = 0
    for rows in dataset.data.to_batches():
        ids, labels = (rows[name].flatten().to_numpy() for name in ("input_ids", "labels"))
        is_packed = unpack and "seq_lengths" in rows.schema.names
        lengths = (rows["seq_lengths"].flatten() if is_packed else rows["input_ids"].value_lengths()).to_numpy()
        starts = np.cumsum(lengths) - lengths
        filled = np.flatnonzero(lengths)
        for at in filled[np.isin(_key(lengths[filled], ids[starts[filled] + lengths[filled] // 2]), keys)]:
            part = slice(starts[at], starts[at] + lengths[at])
            yield first + int(at), Tokens.of(ids[part], labels[part])
        first += len(rows)
