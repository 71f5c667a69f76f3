"""Tensor names that TRL sends to vLLM, and that vLLM's own models do not know."""

from collections.abc import Iterator
from typing import Any

from expspec.runtime.compat import check
from expspec.runtime.compat.trainer import private
from expspec.runtime.compat.types import GrpoTrainer


def send_names_that_vllm_loads(trainer: GrpoTrainer) -> None:
    """transformers 5.25 has no `vision_model` level in Gemma 3's tower, and vLLM up to 0.35 needs it.

    TRL 1.20 sends every tensor under transformers' name, so the first synchronization would fail, even on text.
    """
    generation = private(trainer.vllm_generation)
    if trainer.model.config.model_type != "gemma3" or generation.model_impl == "transformers":
        return
    check.require(["vllm_names"])
    named_weights = generation._iter_named_params

    def renamed() -> Iterator[tuple[str, Any]]:
        for name, weight in named_weights():
            is_nested = ".vision_model." in name
            yield name if is_nested else name.replace("vision_tower.", "vision_tower.vision_model."), weight

    generation._iter_named_params = renamed
