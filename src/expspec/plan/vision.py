"""The parts of a vision-language model, by the names of their modules, and what a run must show of them."""

import re
from typing import Literal

from expspec.core.rules import Rule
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

Part = Literal["tower", "projector"]
PARTS: tuple[Part, ...] = ("tower", "projector")
TILED_TYPES = ("idefics3", "smolvlm")
"""Their processors scale every image, small or large, to one longest edge, and cut it into tiles."""

_TOWER = "visual|vision_tower|vision_model|vision_encoder|image_tower"
_PROJECTOR = "merger|deepstack_merger_list|connector|multi_modal_projector|mm_projector|embed_vision|aligner"
# Qwen keeps its projectors inside the tower's module.
_PATTERNS = {
    "tower": rf"(?!(.*\.)?({_PROJECTOR})(\.|$))(.*\.)?({_TOWER})(\..*)?",
    "projector": rf"(.*\.)?({_PROJECTOR})(\..*)?",
}


def part_of(name: str) -> Part | None:
    """The vision part that a module or tensor belongs to."""
    return next((part for part in PARTS if re.fullmatch(_PATTERNS[part], name)), None)


def asked_of(vision: Vision | None) -> dict[Part, Training]:
    """What the spec says of each part; one that it leaves open is absent."""
    choices = (vision.tower, vision.projector or vision.tower) if vision else (None, None)
    return {part: choice for part, choice in zip(PARTS, choices, strict=True) if choice}


def field_of(vision: Vision | None, part: Part) -> str:
    """The field that decides a part."""
    return "vision.projector" if part == "projector" and vision and vision.projector else "vision.tower"


def frozen_pattern(vision: Vision | None) -> str | None:
    """A regular expression for the whole name of every frozen module: PEFT's `exclude_modules`."""
    frozen = [_PATTERNS[part] for part, choice in asked_of(vision).items() if choice == "frozen"]
    return "|".join(frozen) or None
