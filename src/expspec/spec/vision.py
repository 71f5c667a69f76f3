"""The `vision` section."""

from typing import Literal

from expspec.spec.base import Count, Section, setting

Training = Literal["frozen", "trained"]


class Vision(Section):
    """How a vision-language model sees images, and which of its vision parts learn."""

    min_pixels: Count | None = setting(
        None, doc="Smaller images are enlarged to this area. Default: the processor's own limit.", trl="min_pixels"
    )
    max_pixels: Count | None = setting(
        None, doc="Larger images are shrunk to this area. Default: the processor's own limit.", trl="max_pixels"
    )
    tower: Training | None = setting(
        None,
        doc="Whether the vision encoder learns; with `lora`, through the modules that the adapter's settings name. "
        "Default: like any other part of the model.",
        trl=("freeze_vision_tower", "freeze_vit"),
    )
    projector: Training | None = setting(
        None,
        doc="The same for the modules that turn the encoder's output into tokens. Default: as `tower`.",
        trl=("freeze_multi_modal_projector", "freeze_aligner"),
    )
