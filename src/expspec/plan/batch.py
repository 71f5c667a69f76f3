"""How an update's sequences are spread over devices and passes."""

from dataclasses import dataclass

from expspec.plan.methods import method_of
from expspec.spec.model import Spec

LARGEST_DEFAULT_MICRO_BATCH = 8


@dataclass(frozen=True)
class Batch:
    """`size` = `replicas` × `micro` × `accumulation` sequences per update. `rollout` is GRPO's, in sequences."""

    size: int
    replicas: int
    micro: int
    accumulation: int
    rollout: int | None = None

    @property
    def updates_per_rollout(self) -> int:
        return (self.rollout or self.size) // self.size


def ranks(spec: Spec) -> int:
    """The number of training processes."""
    return spec.target.nodes * spec.target.devices_per_node


def replicas(spec: Spec) -> int:
    """How many different sequences are trained on at once; devices that share a sequence count as one."""
    return max(1, ranks(spec) // spec.target.sequence_parallel)


def batch_size(spec: Spec) -> int:
    assert spec.train.batch_size is not None, "the loader fills it in"
    return spec.train.batch_size


def rollout_size(spec: Spec) -> int | None:
    return method_of(spec).rollout_size


def splits(spec: Spec) -> list[Batch]:
    """The ways to run the batch that the spec leaves open, the largest micro-batch first; none where it cannot."""
    size, copies, rollout = batch_size(spec), replicas(spec), rollout_size(spec)
    if rollout is not None and rollout % size:
        return []
    asked = spec.target.micro_batch_size
    micros = [asked] if asked else range(LARGEST_DEFAULT_MICRO_BATCH, 0, -1)
    return [Batch(size, copies, m, size // (copies * m), rollout) for m in micros if size % (copies * m) == 0]
