"""How many steps the trainer will take, and the learning rate of each."""

import math
from collections.abc import Mapping
from typing import Any

from expspec.plan.batch import Batch
from expspec.plan.methods import method_of
from expspec.plan.mixture import epoch_counts
from expspec.sources.datasets import training_fields
from expspec.sources.inputs import Inputs
from expspec.spec.data import DataSource
from expspec.spec.model import Spec


def source_rows(spec: Spec, inputs: Inputs) -> list[int] | None:
    """The row count of each training dataset, from the data or else from its pin."""
    sources = zip(training_fields(spec), spec.data.train, strict=True)
    counts = [inputs.data[name].rows if name in inputs.data else _rows_by_pin(spec, source) for name, source in sources]
    return None if None in counts else [rows or 0 for rows in counts]


def _rows_by_pin(spec: Spec, source: DataSource) -> int | None:
    if source.rows is None or source.filter or any(function.batched for function in source.map):
        return None
    if spec.data.holdout is not None or len({part.name for part in source.slices}) > 1:
        return None
    sliced = sum(len(part.rows(source.rows)) for part in source.slices)
    return min(sliced, source.limit or sliced)


def training_rows(spec: Spec, inputs: Inputs) -> int | None:
    """Rows in one epoch, after a mixture's `fraction` and `weight`."""
    counts = source_rows(spec, inputs)
    return None if counts is None else sum(epoch_counts(spec.data.train, counts))


def steps_per_epoch(spec: Spec, batch: Batch, rows: int) -> int:
    """The optimizer steps in one epoch. With packing, `rows` is the number of packed sequences."""
    return method_of(spec).steps_per_epoch(batch, rows)


def count_steps(spec: Spec, batch: Batch, rows: int | None) -> int | None:
    if spec.train.steps is not None:
        return spec.train.steps
    return None if rows is None else math.ceil((spec.train.epochs or 0) * steps_per_epoch(spec, batch, rows))


def warmup_steps(spec: Spec, steps: int) -> int:
    return spec.train.warmup_steps or math.ceil(steps * spec.train.warmup_ratio)


def learning_rate(spec: Spec, step: int, steps: int) -> float | None:
    """The learning rate at `step`, counted from 1. None for a schedule that is not modeled here."""
    peak, warmup, done = spec.train.learning_rate, warmup_steps(spec, steps), step - 1
    options: Mapping[str, Any] = spec.trl.get("lr_scheduler_kwargs") or {}
    if spec.train.schedule == "warmup_stable_decay":
        return None
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    wave = 0.5 * (1 + math.cos(2 * math.pi * options.get("num_cycles", 0.5) * progress))
    match spec.train.schedule:
        case "linear":
            return peak * (1 - progress)
        case "cosine":
            return peak * wave
        case "cosine_with_min_lr":
            floor = options.get("min_lr", peak * options.get("min_lr_rate", 0))
            return float(floor + (peak - floor) * wave)
        case "cosine_with_restarts":
            return peak * 0.5 * (1 + math.cos(math.pi * (options.get("num_cycles", 1) * progress % 1)))
        case "polynomial":
            end = options.get("lr_end", 1e-7)
            return float((peak - end) * (1 - progress) ** options.get("power", 1.0) + end)
        case "inverse_sqrt":
            scale = options.get("timescale") or warmup or 10_000
            return peak / math.sqrt((done + scale - warmup) / scale)
    return peak
