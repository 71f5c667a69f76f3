"""Measuring how much the completions of a rollout repeat each other, from their fingerprints."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import torch

from expspec.verify.steps.metrics import ANSWER_ID, COPIED_GROUPS, SAME_ANSWER

# Six bytes, so that a float holds a fingerprint exactly.
_FINGERPRINT_BYTES = 6


def fingerprints(completion_ids: torch.Tensor, padding: int | None) -> list[int]:
    """A number for each completion that does not depend on how far its batch was padded."""
    rows = completion_ids.cpu().numpy()
    digests = (hashlib.blake2b(row[row != padding].tobytes(), digest_size=_FINGERPRINT_BYTES) for row in rows)
    return [int.from_bytes(digest.digest()) for digest in digests]


def repetition(answers: Sequence[int], groups: int) -> dict[str, float]:
    """The step's metrics on repeated completions. `answers` has the fingerprints of all ranks, group after group."""
    if not groups or not answers or len(answers) % groups:
        return {}
    size = len(answers) // groups
    copied = sum(len(set(answers[first : first + size])) == 1 for first in range(0, len(answers), size))
    [(commonest, count)] = Counter(answers).most_common(1)
    return {COPIED_GROUPS: copied / groups, SAME_ANSWER: count / len(answers), ANSWER_ID: float(commonest)}
