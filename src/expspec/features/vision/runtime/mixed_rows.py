"""GRPO on data in which only some rows have images, which TRL gets wrong in four ways."""

from typing import Any

import pyarrow.compute

from expspec.runtime.compat.grpo import Generation, before_logprobs, on_generation, on_rollout
from expspec.runtime.compat.types import Batch, GrpoTrainer, Trainer
from expspec.runtime.job import Feature

_IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


class RowsWithoutImages(Feature[GrpoTrainer]):
    def applies(self) -> bool:
        return self.spec.grpo is not None

    def attach(self, trainer: GrpoTrainer) -> None:
        if "images" not in trainer.train_dataset.column_names:
            return
        if trainer.accelerator.num_processes > 1 and has_rows_without_images(trainer):
            # To log the images, TRL would gather them on only those ranks that have some.
            vars(trainer)["log_multimodal"] = False
        on_generation(trainer, _empty_lists)
        on_rollout(trainer, _count_by_row)
        before_logprobs(trainer, _count_by_row)
        for model in filter(None, (trainer.model, trainer.ref_model)):
            for module in model.modules():
                if hasattr(type(module), "get_image_features"):
                    module.register_forward_pre_hook(_without_unused_pixels, with_kwargs=True)


def has_rows_without_images(trainer: Trainer) -> bool:
    """Whether a dataset of the trainer has a column of images that is empty in some row."""
    datasets: list[Any] = [trainer.train_dataset, getattr(trainer, "eval_dataset", None)]
    columns = [data.data.column("images") for data in datasets if "images" in getattr(data, "column_names", ())]
    return any(pyarrow.compute.min(pyarrow.compute.list_value_length(c).fill_null(0)).as_py() == 0 for c in columns)


def _empty_lists(generation: Generation) -> None:
    """Replace None with an empty list. TRL would give the processor None for a row without images."""
    if images := generation.images:
        images[:] = [row or [] for row in images]


def _count_by_row(batch: Batch) -> None:
    """Count one image per row for Idefics3, whose pixels are laid out by row.

    TRL would otherwise split them by image.
    """
    if batch.get("pixel_attention_mask") is not None and batch["pixel_values"].ndim == 5:
        batch["num_images"] = [1] * len(batch["pixel_values"])


def _without_unused_pixels(module: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Drop the pixels from a text-only micro-batch.

    TRL still passes a slice of them, on which the vision tower crashes.
    """
    tokens = keywords.get("input_ids")
    if keywords.get("pixel_values") is None or tokens is None or (tokens == module.config.image_token_id).any():
        return arguments, keywords
    return arguments, {name: value for name, value in keywords.items() if name not in _IMAGE_INPUTS}
