"""Converting the ways in which datasets store images to the format that TRL reads."""

import base64
import binascii
from collections.abc import Callable
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.rules import Rule
from expspec.core.text import LFS_POINTER, display_path, pluralize
from expspec.sources.parts import CONVERSATIONS, image_parts, inline_image, is_image
from expspec.sources.rows import Row
from expspec.sources.tally import image_paths

IMAGES_READ = Rule(
    "images-usable",
    reason="TRL opens a row's images only when it reaches that batch, so a bad image can crash the job hours in.",
    fix="Give each image as a path relative to the data file, as a `data:` URL, or as bytes in Parquet.",
)

TAG = "<image>"
Image = Path | bytes
Message = dict[str, Any]
_MakeError = Callable[..., RuleViolation]


def placed(row: Row, data_file: Path, line: int) -> Row:
    """The row with a list of paths or bytes in `images`, and a placeholder for each in its messages.

    Images go where the messages have image parts, else where their text has `<image>`, else before the first user's
    text. Raises RuleViolation if the numbers of images and placeholders differ.
    """

    def error(message: str, fix: str = IMAGES_READ.fix) -> RuleViolation:
        return RuleViolation(IMAGES_READ.fail(message, fix=fix, file=display_path(data_file), line=line))

    values = [item for name in ("image", "images") for item in _as_list(row.get(name))]
    images = [_image(value, data_file, error) for value in values]
    if any(inline_image(part) for part in image_parts(row)):
        raise error("This row has images both in a column and in its messages.", "Keep one of the two.")
    row = {name: value for name, value in row.items() if name != "image"} | {"images": images}
    for column, role in (("prompt", "user"), ("completion", "assistant")):
        if isinstance(row.get(column), str):
            row[column] = [{"role": role, "content": row[column]}]
    columns = [column for column in CONVERSATIONS if row.get(column)]
    by_tags = bool(images) and not any(image_parts(row))
    for column in columns:
        row[column] = [_in_parts(message, by_tags) for message in row[column]]
        messages = row[column]
        if any(m["role"] != "user" and part["type"] == "image" for m in messages for part in m.get("content") or ()):
            raise error(f"`{column}` has an image outside a user's message.", "Move it to a user message.")
        if column == "completion":
            continue
        places = sum(1 for _ in image_parts({column: messages}))
        first = next((message for message in messages if message["role"] == "user"), None)
        if not places and first:
            first["content"] = [*({"type": "image"} for _ in images), *(first.get("content") or ())]
        elif places != len(images):
            message = (
                f"This row has {pluralize(len(images), 'image')}, and `{column}` has {pluralize(places, 'place')} "
                "for one."
            )
            raise error(message, f"Give each image one `{TAG}` or one part of type `image`, or mark none.")
    return row


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _image(value: Any, data_file: Path, error: _MakeError) -> Image:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes) and value:
        return value
    if not isinstance(value, str) or not value:
        raise error("One of this row's images is neither a path nor the bytes of an image.")
    if value.startswith("data:"):
        try:
            return base64.b64decode("".join(value.partition(";base64,")[2].split()) or "?", validate=True)
        except (binascii.Error, ValueError):
            raise error("This row's `data:` URL is not valid base64.") from None
    paths = image_paths(data_file, {"image": value})
    if not paths:
        fix = f"{IMAGES_READ.fix} If the column does not contain images, rename it: `columns: {{container: image}}`."
        raise error(f"TRL treats `{value[:80]}` as an image, and there is no such file.", fix)
    with paths[0].open("rb") as file:
        head = file.read(len(LFS_POINTER))
    if head == LFS_POINTER:
        raise error(
            f"{display_path(paths[0])} is a Git LFS pointer, not the image.", "Run `git lfs pull`, and pin again."
        )
    if not head:
        raise error(f"{display_path(paths[0])} is empty.", "Restore the image, and pin again.")
    return paths[0]


def _in_parts(message: Message, by_tags: bool) -> Message:
    """Convert a message's content to a list of parts.

    Null keys are dropped: Parquet gives every part every key, and chat templates treat any part with an `image` key as
    an image.
    """
    message = {key: value for key, value in message.items() if value is not None}
    parts: list[dict[str, Any]] = []
    content = message.get("content", [])
    for part in content if isinstance(content, list) else [content]:
        if is_image(part):
            parts.append({"type": "image"})
            continue
        part = part if isinstance(part, dict) else {"text": str(part)}
        part = {"type": "text"} | {key: value for key, value in part.items() if value is not None}
        if by_tags and message["role"] == "user" and TAG in str(part.get("text")):
            for index, piece in enumerate(str(part["text"]).split(TAG)):
                parts += [{"type": "image"}] if index else []
                parts += [{"type": "text", "text": piece}] if piece else []
        else:
            parts.append(part)
    return message | {"content": parts}
