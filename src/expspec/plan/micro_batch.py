"""Continuing a run with a smaller micro-batch after it ran out of memory."""

import re

from expspec.plan.batch import Batch
from expspec.spec.model import Spec

OUT_OF_MEMORY = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|can't allocate memory|Cannot allocate memory")
"""What torch's errors say, and so what the record says, also that of an earlier release."""


def smaller_micro_batch(batch: Batch) -> int | None:
    """The largest micro-batch below this one that gives the same global batch."""
    each = batch.micro * batch.accumulation
    return next((size for size in range(batch.micro // 2, 0, -1) if each % size == 0), None)


def is_smaller_split(before: Batch, now: Batch) -> bool:
    same_steps = (before.size, before.replicas, before.rollout) == (now.size, now.replicas, now.rollout)
    return same_steps and now.micro < before.micro


def obstacle(spec: Spec) -> str | None:
    """The key of `trl` with which a step's rows depend on the micro-batch size, if the spec has one."""
    if spec.trl.get("train_sampling_strategy", "random") not in ("random", "sequential", "group_by_length"):
        return "train_sampling_strategy"
    return "dataloader_drop_last" if spec.trl.get("dataloader_drop_last") else None
