"""The `vision` section: limits on the size of images, and which vision modules are trained."""

import math
from collections.abc import Mapping
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.plan.vision import PARTS_AS_ASKED, PIXELS_APPLY, asked_of, field_of, frozen_pattern, part_of
from expspec.runtime.compat.grpo import is_grpo
from expspec.runtime.compat.types import Trainer
from expspec.runtime.images import limits_by_area, pixels_seen, resized, set_limits
from expspec.runtime.job import Build, Feature


class PixelLimits(Feature[Trainer]):
    def applies(self) -> bool:
        return self.spec.vision is not None

    def attach(self, trainer: Trainer) -> None:
        vision = self.spec.vision
        if vision is None or not (vision.min_pixels or vision.max_pixels):
            return
        processor = trainer.processing_class.image_processor
        own = processor.size
        set_limits(processor, vision)
        if is_grpo(trainer) and trainer.use_vllm:
            resize_for_vllm(trainer.vllm_generation, processor, own)

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        """Test each limit by processing an image that lies outside it."""
        assert self.spec.vision is not None
        least, most = self.spec.vision.min_pixels, self.spec.vision.max_pixels
        processor = getattr(trainer.processing_class, "image_processor", None)
        return {
            "vision": processor is not None,
            "vision.min_pixels": least and min(least, pixels_seen(processor, max(4, math.isqrt(least) // 2))),
            "vision.max_pixels": most and max(most, pixels_seen(processor, math.isqrt(most) * 9 // 8 + 64)),
        }


def resize_for_vllm(sampler: Any, processor: Any, own_limits: Any) -> None:
    """Resize images before vLLM gets them.

    It applies the model's own limits, and keeps an image that is within them.
    """
    inside = limits_by_area(processor) and (
        own_limits["shortest_edge"] <= processor.size["shortest_edge"]
        and processor.size["longest_edge"] <= own_limits["longest_edge"]
    )
    if not inside:
        message = "vLLM resizes images to the model's own limits, so sampling and training would see different images."
        fix = "Keep the limits within those of the model's processor, or sample without vLLM."
        raise RuleViolation(PIXELS_APPLY.fail(message, fix=fix, field="vision"))
    generate = sampler.generate

    def generate_resized(prompts: Any, images: Any, *arguments: Any, **keywords: Any) -> Any:
        images = images and [row and [resized(processor, image) for image in row] for row in images]
        return generate(prompts, images, *arguments, **keywords)

    sampler.generate = generate_resized


class VisionModules(Feature[Trainer]):
    def applies(self) -> bool:
        return self.spec.vision is not None

    def configure(self, build: Build) -> None:
        if adapter := build.keywords.get("peft_config"):
            adapter.exclude_modules = frozen_pattern(self.spec.vision)

    def attach(self, trainer: Trainer) -> None:
        vision, asked = self.spec.vision, asked_of(self.spec.vision)
        for name, parameter in trainer.model.named_parameters():
            if (part := part_of(name)) and asked.get(part) == "frozen" and self.spec.lora is None:
                parameter.requires_grad_(False)
        learns = _learning(trainer.model)
        for part in asked:
            if part not in learns and field_of(vision, part) == f"vision.{part}":
                message = f"No module of this model has a name that expspec recognises as a vision {part}."
                raise RuleViolation(PARTS_AS_ASKED.fail(message, fix="Remove the field.", field=f"vision.{part}"))

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        vision, asked = self.spec.vision, asked_of(self.spec.vision)
        observed: dict[str, Any] = {"vision.tower": None, "vision.projector": None}
        for part, learns in _learning(trainer.model).items():
            state, field = "trained" if learns else "frozen", field_of(vision, part)
            if part in asked and (field == f"vision.{part}" or (asked[part] == "frozen" and learns)):
                observed[f"vision.{part}"] = state
        return observed


def _learning(model: Any) -> dict[Any, bool]:
    """For each vision part that the model has, whether any of its parameters is trainable."""
    learns: dict[Any, bool] = {}
    for name, parameter in model.named_parameters():
        if part := part_of(name):
            learns[part] = learns.get(part, False) or parameter.requires_grad
    return learns
