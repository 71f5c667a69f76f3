"""Image parts inside chat messages, which are either placeholders or inline images."""

from collections.abc import Iterator
from typing import Any

from expspec.sources.rows import Row

CONVERSATIONS = ("prompt", "completion", "messages")


def lifted(row: Row) -> Row:
    """Move a row's inline images from its messages to the `images` column, so that the pin covers them."""
    inline = [image for part in image_parts(row) if (image := inline_image(part))]
    if not inline or row.get("images") or row.get("image"):
        return row
    row = row | {"images": inline}
    for column in CONVERSATIONS:
        if isinstance(row.get(column), list):
            row[column] = [_with_placeholders(message) for message in row[column]]
    return row


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def image_parts(row: Row) -> Iterator[dict[str, Any]]:
    for column in CONVERSATIONS:
        messages = row.get(column)
        for message in messages if isinstance(messages, list) else ():
            if isinstance(message, dict) and isinstance(message.get("content"), list):
                yield from filter(is_image, message["content"])


def inline_image(part: dict[str, Any]) -> Any:
    value = part.get("image") or part.get("image_url") or part.get("url") or part.get("path")
    value = value["url"] if isinstance(value, dict) and "url" in value else value
    return value.removeprefix("file://") if isinstance(value, str) else value


def _with_placeholders(message: Any) -> Any:
    if not isinstance(message, dict) or not isinstance(message.get("content"), list):
        return message
    return message | {"content": [{"type": "image"} if is_image(part) else part for part in message["content"]]}
