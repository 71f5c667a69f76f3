"""Opening images, and the limits on their size in a live image processor."""

import io
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import PIL.Image
from transformers.image_utils import SizeDict

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path
from expspec.plan.vision import PIXELS_APPLY
from expspec.runtime.compat.helpers import qwen_image_size
from expspec.sources.images import IMAGES_READ, Image
from expspec.sources.row_store import Located
from expspec.spec.vision import Vision

PLACE = "expspec_place"
"""The column, in SFT rows with images, that has each row's file and line."""


def readable(rows: Iterable[Located]) -> Iterator[Located]:
    """The same rows. Raises RuleViolation at the first image that cannot be read."""
    seen: set[Path | int] = set()
    for file, line, row in rows:
        for number, image in enumerate(row["images"], 1):
            key = image if isinstance(image, Path) else hash(image)
            if key not in seen and (fault := _fault(image)):
                name = display_path(image) if isinstance(image, Path) else f"This row's image {number}"
                fix = "Restore the image, or remove the row, and pin again."
                raise RuleViolation(
                    IMAGES_READ.fail(f"{name} cannot be read: {fault}.", fix=fix, file=display_path(file), line=line)
                )
            seen.add(key)
        yield file, line, row


def _fault(image: Image) -> str | None:
    """Why an image cannot be read, or None.

    For speed, a PNG is only verified, and a JPEG decoded at 1/8 of its size.
    """
    try:
        with PIL.Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
            if opened.format == "PNG":
                opened.verify()
            else:
                opened.draft(None, (1, 1))
                opened.load()
    except PIL.UnidentifiedImageError:
        return "Pillow does not recognise its format"
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
        return str(error).rstrip(".")
    return None


def size_of(stored: Mapping[str, Any]) -> tuple[int, int]:
    """The width and height of an image as a dataset holds it, from its header."""
    with PIL.Image.open(io.BytesIO(stored["bytes"]) if stored["bytes"] else stored["path"]) as image:
        turned = image.format != "PNG" and image.getexif().get(PIL.Image.ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def limits_by_area(processor: Any) -> bool:
    """Whether the processor limits the area.

    Qwen-VL's store `min_pixels` and `max_pixels` as shortest and longest edge.
    """
    size = getattr(processor, "size", None)
    return hasattr(processor, "merge_size") and bool(size and size.get("shortest_edge") and size.get("longest_edge"))


def set_limits(processor: Any, vision: Vision) -> None:
    """Apply the spec's pixel limits to an image processor.

    It is saved with the model, so they also apply in serving.
    """
    least, most = vision.min_pixels, vision.max_pixels
    name, field = type(processor).__name__, "vision.min_pixels" if least else "vision.max_pixels"
    if limits_by_area(processor):
        own_least, own_most = processor.size["shortest_edge"], processor.size["longest_edge"]
        most = most or max(own_most, least or 0)
        processor.size = SizeDict(shortest_edge=least or min(own_least, most), longest_edge=most)
        return
    if least or not most or not hasattr(processor, "max_image_size"):
        raise RuleViolation(PIXELS_APPLY.fail(f"The model's {name} has no setting for `{field}`.", field=field))
    tile = processor.max_image_size["longest_edge"]
    if most < tile * tile:
        message = f"The model sees every image as at least one tile of {tile} × {tile} pixels."
        raise RuleViolation(PIXELS_APPLY.fail(message, fix=f"Use {tile * tile} or more.", field=field))
    processor.size = SizeDict(longest_edge=min(processor.size["longest_edge"], math.isqrt(most) // tile * tile))


def pixels_seen(processor: Any, side: int) -> int:
    """The area at which the model sees a square image, found by processing one."""
    output = processor(images=[PIL.Image.new("RGB", (side, side))], return_tensors="pt")
    if "image_grid_thw" in output:
        return int(output["image_grid_thw"][0, 1:].prod()) * processor.patch_size**2
    *_, tiles, _, height, width = output["pixel_values"].shape
    return max(1, tiles - 1) * height * width  # the last of several tiles is the whole image, shrunk


def resized(processor: Any, image: PIL.Image.Image) -> PIL.Image.Image:
    """Resize an image as a processor that limits the area would."""
    limits = processor.size["shortest_edge"], processor.size["longest_edge"]
    height, width = qwen_image_size(image.height, image.width, processor.patch_size * processor.merge_size, *limits)
    return image.convert("RGB").resize((width, height), PIL.Image.Resampling.BICUBIC)
