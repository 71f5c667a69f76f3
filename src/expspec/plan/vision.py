"""Which parts of a vision-language model the spec freezes or trains."""

from expspec.core.rules import Rule
from expspec.models.names import VISION_PATTERNS, VisionPart, vision_part
from expspec.spec.vision import Training, Vision

PIXELS_APPLY = Rule(
    "pixel-limits-apply",
    reason="Image processors resize images in different ways, and silently ignore a limit that they do not support.",
    fix="Remove the limit, and resize the image files themselves.",
)
PARTS_AS_ASKED = Rule(
    "vision-parts-as-asked",
    reason="The weights of a frozen part must not change. A trained part needs images and trainable parameters.",
    fix="Make `vision.tower` and `vision.projector` agree with the data and with `lora`.",
)

PARTS: tuple[VisionPart, ...] = ("tower", "projector")
TILED_TYPES = ("idefics3", "smolvlm")
"""Their processors scale every image, small or large, to one longest edge, and cut it into tiles."""

part_of = vision_part


def asked_of(vision: Vision | None) -> dict[VisionPart, Training]:
    """Whether the spec freezes or trains each part. A part that it does not set is absent."""
    choices = (vision.tower, vision.projector or vision.tower) if vision else (None, None)
    return {part: choice for part, choice in zip(PARTS, choices, strict=True) if choice}


def field_of(vision: Vision | None, part: VisionPart) -> str:
    """The field that decides a part."""
    return "vision.projector" if part == "projector" and vision and vision.projector else "vision.tower"


def frozen_pattern(vision: Vision | None) -> str | None:
    """A regular expression for the whole name of every frozen module: PEFT's `exclude_modules`."""
    frozen = [VISION_PATTERNS[part] for part, choice in asked_of(vision).items() if choice == "frozen"]
    return "|".join(frozen) or None
