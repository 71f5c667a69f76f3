"""Splitting the global batch into data-parallel ranks, micro-batches and gradient accumulation steps."""

from dataclasses import dataclass

from expspec.plan.methods import method_of
from expspec.spec.model import Spec

LARGEST_DEFAULT_MICRO_BATCH = 8


@dataclass(frozen=True)
class Batch:
    """The global batch `size` = data-parallel `replicas` × `micro`-batch size × gradient `accumulation` steps.

    `rollout` is the number of sequences in one rollout, for a method that samples them.
    """

    size: int
    replicas: int
    micro: int
    accumulation: int
    rollout: int | None = None

    @property
    def updates_per_rollout(self) -> int:
        return (self.rollout or self.size) // self.size


def ranks(spec: Spec) -> int:
    """The world size: the number of training processes."""
    return spec.target.nodes * spec.target.devices_per_node


def replicas(spec: Spec) -> int:
    """The data-parallel size. The ranks of a sequence-parallel group count as one."""
    return max(1, ranks(spec) // spec.target.sequence_parallel)


def batch_size(spec: Spec) -> int:
    assert spec.train.batch_size is not None, "the loader fills it in"
    return spec.train.batch_size


def rollout_size(spec: Spec) -> int | None:
    return method_of(spec).rollout_size


def splits(spec: Spec) -> list[Batch]:
    """The valid splits of the global batch, largest micro-batch first. Empty if there is none."""
    size, dp_size, rollout = batch_size(spec), replicas(spec), rollout_size(spec)
    if rollout is not None and rollout % size:
        return []
    requested = spec.target.micro_batch_size
    micros = [requested] if requested else range(LARGEST_DEFAULT_MICRO_BATCH, 0, -1)
    return [Batch(size, dp_size, m, size // (dp_size * m), rollout) for m in micros if size % (dp_size * m) == 0]
