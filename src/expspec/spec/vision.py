"""The `vision` section."""

from typing import Literal

from expspec.spec.base import Count, Section, setting

Training = Literal["frozen", "trained"]


class Vision(Section):
    """Image resolution, and which vision modules of a vision-language model are trained."""

    min_pixels: Count | None = setting(
        None,
        doc="Smaller images are upscaled to this many pixels. Default: the processor's own limit.",
        trl="min_pixels",
    )
    max_pixels: Count | None = setting(
        None,
        doc="Larger images are downscaled to this many pixels. Default: the processor's own limit.",
        trl="max_pixels",
    )
    tower: Training | None = setting(
        None,
        doc="Whether the vision encoder is trained; with `lora`, only its modules that `lora` selects. Default: like "
        "the rest of the model.",
        trl=("freeze_vision_tower", "freeze_vit"),
    )
    projector: Training | None = setting(
        None,
        doc="Whether the projector, which maps the encoder's output to tokens, is trained. Default: as `tower`.",
        trl=("freeze_multi_modal_projector", "freeze_aligner"),
    )
