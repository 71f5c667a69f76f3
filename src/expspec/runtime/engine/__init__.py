"""The engine that holds the weights and steps the optimizer: DDP, FSDP2 or DeepSpeed."""

from expspec.runtime.compat.types import Trainer
from expspec.runtime.engine.base import Engine
from expspec.runtime.engine.sharded import Fsdp2, Zero

__all__ = ["Engine", "engine_of"]


def engine_of(trainer: Trainer) -> Engine:
    """The engine of a trainer that has begun training, detected from its live objects and never from its settings."""
    cache = vars(trainer)
    if "expspec_engine" not in cache:
        cache["expspec_engine"] = next((kind for kind in (Zero, Fsdp2) if kind.runs(trainer)), Engine)(trainer)
    return cache["expspec_engine"]  # type: ignore[no-any-return]
