"""Validation of rows with images and of the `vision` section."""

from collections.abc import Iterator
from dataclasses import replace

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.models.adapters import adapter_of
from expspec.plan.context import ValidationContext, check
from expspec.plan.hardware.lengths import has_images
from expspec.plan.methods import method_of
from expspec.plan.rules.settings import SETTINGS_AGREE
from expspec.plan.trl_release import GENERATION_HOOKS, require_trl
from expspec.plan.vision import PARTS_AS_ASKED, PIXELS_APPLY, TILED_TYPES, asked_of, field_of, part_of
from expspec.sources.datasets import training_fields
from expspec.sources.images import IMAGES_READ, placed

SEES_IMAGES = Rule(
    "model-sees-images",
    reason="Rows with images, and the `vision` section, need a model that has a vision tower.",
    fix="Start from a vision-language model.",
)


@check
def images_usable(context: ValidationContext) -> Iterator[Finding]:
    training, with_images = training_fields(context.spec), 0
    for field, facts in context.inputs.data.items():
        if not (facts.columns["image"] or facts.columns["images"]):
            continue
        try:
            counts = [len(placed(row, file, line)["images"]) for file, line, row in facts.read()]
        except RuleViolation as violation:
            yield from (replace(finding, field=field) for finding in violation.findings)
            continue
        if any(counts) and _has_tower(context) is False:
            yield SEES_IMAGES.fail("The rows have images, and the model has no vision tower.", field=field)
        elif any(counts):
            yield IMAGES_READ.ok(f"Each of {pluralize(sum(counts), 'image')} has a position in its row.", field=field)
            with_images += sum(map(bool, counts)) if field in training else 0
    if with_images:
        yield from require_trl(context.spec, GENERATION_HOOKS, training[0], "Training on images")
        yield from _text_only_settings(context)


def _text_only_settings(context: ValidationContext) -> Iterator[Finding]:
    sft, trl = context.spec.sft, context.spec.trl
    used = {
        "sft.packing": method_of(context.spec).packs_rows,
        "trl.padding_free": trl.get("padding_free"),
        "trl.truncation_mode": sft and sft.max_tokens and trl.get("truncation_mode") == "keep_end",
    }
    for field in (field for field, value in used.items() if value):
        yield SETTINGS_AGREE.fail(f"TRL cannot use this `{field}` on rows with images.", fix="Remove it.", field=field)


def _has_tower(context: ValidationContext) -> bool | None:
    model = context.inputs.models.get("model")
    return None if model is None else model.config.get("vision_config") is not None


@check
def pixel_limits_apply(context: ValidationContext) -> Iterator[Finding]:
    vision, model = context.spec.vision, context.inputs.models.get("model")
    if vision is None:
        return
    min_pixels, max_pixels = vision.min_pixels, vision.max_pixels
    field = "vision.min_pixels" if min_pixels else "vision.max_pixels"
    tiled = model is not None and model.config.get("model_type") in TILED_TYPES
    if _has_tower(context) is False:
        yield SEES_IMAGES.fail("The model has no vision tower.", fix="Remove the `vision` section.", field="vision")
    elif min_pixels and max_pixels and min_pixels > max_pixels:
        yield PIXELS_APPLY.fail(f"{min_pixels:,} is above `max_pixels`, {max_pixels:,}.", fix="Lower it.", field=field)
    elif min_pixels and tiled:
        message = "This model's processor scales every image to one size, so `min_pixels` is not supported."
        yield PIXELS_APPLY.fail(message, fix="Remove `min_pixels`.", field=field)
    elif max_pixels and tiled and context.spec.target.vllm:
        message = "vLLM would cut this model's images into more tiles than the trainer does."
        yield PIXELS_APPLY.fail(message, fix="Remove `max_pixels`, or sample without vLLM.", field=field)
    elif min_pixels or max_pixels:
        yield PIXELS_APPLY.deferred("The job tries the limits on the model's own processor.", field=field)


@check
def vision_parts_as_asked(context: ValidationContext) -> Iterator[Finding]:
    spec, model = context.spec, context.inputs.models.get("model")
    architecture = model.exact_architecture if model else None
    for part, choice in asked_of(spec.vision).items() if _has_tower(context) is not False else ():
        field = field_of(spec.vision, part)
        if choice == "trained" and has_images(spec, context.inputs) is False:
            message = f"The data has no images, so the {part} would get no gradient."
            yield PARTS_AS_ASKED.fail(message, fix="Set it to `frozen`.", field=field)
            return
        if spec.lora is None or architecture is None or architecture.tower is None:
            continue
        adapter = adapter_of(architecture, spec.lora)
        whole, adapted = (any(part_of(m.name) == part for m in modules) for modules in (adapter.whole, adapter.modules))
        if choice == "frozen" and whole:
            message = f"The {part} is frozen, and `lora.train_fully` names a module of it."
            yield PARTS_AS_ASKED.fail(message, fix="Remove one of the two.", field=field)
        elif choice == "trained" and not (whole or adapted) and field == f"vision.{part}":
            example = next(
                (m.name for m in architecture.modules if part_of(m.name) == part and m.kind == "linear"), None
            )
            fix = f"Add a module such as `{example}`, or use `all-linear`." if example else "Use `lora.train_fully`."
            yield PARTS_AS_ASKED.fail(f"`lora.targets` matches no module of the {part}.", fix=fix, field=field)
