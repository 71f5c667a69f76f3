"""What the recorder must ask of the engine that holds the weights and steps the optimizer."""

from typing import Any

from expspec.runtime.engine.base import Engine
from expspec.runtime.engine.sharded import Fsdp2, Zero

__all__ = ["Engine", "engine_of"]


def engine_of(trainer: Any) -> Engine:
    """The engine of a trainer whose training has begun, told by its live objects and never by its settings."""
    if not hasattr(trainer, "_expspec_engine"):
        kind = next((kind for kind in (Zero, Fsdp2) if kind.runs(trainer)), Engine)
        trainer._expspec_engine = kind(trainer)
    return trainer._expspec_engine
