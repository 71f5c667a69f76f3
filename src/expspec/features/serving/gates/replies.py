"""Building the request that the gates send, and checking the replies."""

import base64
import json
import mimetypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.secrets import redact_text
from expspec.core.text import display_path
from expspec.spec.serve import Gates

_MAX_QUOTE = 160


def chat_request(gates: Gates, model: str, system: str | None, images: Sequence[Path]) -> bytes:
    """Build the request. Decoding is greedy, so that a check is repeatable."""
    parts = [*map(_image_part, images), {"type": "text", "text": gates.prompt}]
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": parts if images else gates.prompt})
    request = {"model": model, "messages": messages, "max_tokens": gates.max_completion_tokens, "temperature": 0}
    return json.dumps(request).encode()


def fault_of(status: int, body: bytes, gates: Gates) -> str | None:
    """What is wrong with a reply, phrased to follow 'The first'. None for a valid reply."""
    if status != 200:
        return f"has status {status}: {_quoted(body.decode(errors='replace'))}"
    try:
        choices = [(choice["message"], choice.get("finish_reason")) for choice in json.loads(body)["choices"]]
        texts = [(_text_of(message), reason) for message, reason in choices]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return f"is not a chat completion: {_quoted(body.decode(errors='replace'))}"
    for text, reason in texts or [("", None)]:
        cut = ", and was cut off at the token limit" if reason == "length" else ""
        if not text.strip():
            return f"is empty{cut}"
        if gates.reply == "json" and not _is_json(text):
            return f"is not JSON{cut}: {_quoted(text)}"
    return None


def _text_of(message: dict[str, Any]) -> str:
    """A message's text or, for a tool call, its arguments."""
    calls = message.get("tool_calls")
    text = message.get("content") or (calls[0]["function"]["arguments"] if calls else "")
    if not isinstance(text, str):
        raise TypeError("the content is not text")
    return text


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # NaN and Infinity are not JSON, and `int` rejects them
    except (ValueError, RecursionError):
        return False
    return True


def _quoted(text: str) -> str:
    line = " ".join(redact_text(text[: 100 * _MAX_QUOTE]).split())
    return f"“{line[:_MAX_QUOTE]}{'…' if len(line) > _MAX_QUOTE else ''}”"


def _image_part(path: Path) -> dict[str, Any]:
    kind = "image/webp" if path.suffix.lower() == ".webp" else mimetypes.guess_type(path.name)[0] or ""
    if not kind.startswith("image/") or not path.is_file():
        raise ExpspecError(
            f"{display_path(path)} is not an image file.", fix="List PNG or JPEG files in `serve.gates.images`."
        )
    url = f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
