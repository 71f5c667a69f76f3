"""The parts of a vision-language model, by the names of their modules, and what a run must show of them."""

from expspec.core.rules import Rule
from expspec.models.names import VISION_PATTERNS, VisionPart, vision_part
from expspec.spec.vision import Training, Vision

PIXELS_APPLY = Rule(
    "pixel-limits-apply",
    reason="Image processors size images in different ways, and ignore a limit that they do not know.",
    fix="Remove the limit, and resize the image files themselves.",
)
PARTS_AS_ASKED = Rule(
    "vision-parts-as-asked",
    reason="A frozen part must keep its weights, and a trained one needs images and something trainable to learn.",
    fix="Make `vision.tower` and `vision.projector` agree with the data and with `lora`.",
)

PARTS: tuple[VisionPart, ...] = ("tower", "projector")
TILED_TYPES = ("idefics3", "smolvlm")
"""Their processors scale every image, small or large, to one longest edge, and cut it into tiles."""

part_of = vision_part


def asked_of(vision: Vision | None) -> dict[VisionPart, Training]:
    """What the spec says of each part; one that it leaves open is absent."""
    choices = (vision.tower, vision.projector or vision.tower) if vision else (None, None)
    return {part: choice for part, choice in zip(PARTS, choices, strict=True) if choice}


def field_of(vision: Vision | None, part: VisionPart) -> str:
    """The field that decides a part."""
    return "vision.projector" if part == "projector" and vision and vision.projector else "vision.tower"


def frozen_pattern(vision: Vision | None) -> str | None:
    """A regular expression for the whole name of every frozen module: PEFT's `exclude_modules`."""
    frozen = [VISION_PATTERNS[part] for part, choice in asked_of(vision).items() if choice == "frozen"]
    return "|".join(frozen) or None
