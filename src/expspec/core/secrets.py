"""Recognising credentials, so that none is written to a bundle, a record or a report."""

import os
import re
from collections.abc import Mapping
from typing import Any

MASK = "[redacted]"

_NAME = re.compile(
    r"(^|[_.-])(password|passwd|secret|api_?key|access_?key|private_?key|credentials?|authorization)($|[_.-])"
    r"|^token$|(^|[_.-])(hf|hub|api|auth|access|bearer|github|gh|gitlab|session|slack|bot)_token$",
    re.IGNORECASE,
)
_VALUE = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|\bgh[pousr]_[A-Za-z0-9]{30,}|\bgithub_pat_\w{30,}|\bglpat-[\w-]{20,}"
    r"|\bsk-(?=[\w-]{0,80}\d)[\w-]{20,}|\bwandb_v1_\w{30,}|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\bAIza[\w-]{35}"
    r"|\bxox[abprs]-[\w-]{10,}|\bBearer (?=[\w.~+/-]{0,80}\d)[\w.~+/-]{20,}|-----BEGIN [A-Z ]*PRIVATE KEY-----"
    r"|(?<=://)[^/\s:@]{1,200}:[^/\s@]{1,400}(?=@)"
)


def is_secret_name(name: str) -> bool:
    """Whether a key of this name holds a credential. `eos_token` and `max_tokens` do not."""
    return bool(_NAME.search(name))


def redact_text(text: str) -> str:
    """Mask whatever looks like a credential, and the value of every environment variable that is named like one."""
    for name in os.environ:
        if (is_secret_name(name) or name.endswith("_TOKEN")) and _worth_hiding(value := os.environ[name]):
            text = text.replace(value, MASK)
    return _VALUE.sub(MASK, text)


def holds_secret(text: str) -> bool:
    return redact_text(text) != text


def redact(value: Any) -> Any:
    """`value` with every credential masked, by the name of its key or by its looks."""
    if isinstance(value, Mapping):
        return {
            key: MASK if isinstance(item, str) and item and is_secret_name(str(key)) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return redact_text(value) if isinstance(value, str) else value


def _worth_hiding(value: str) -> bool:
    """Short values and paths (`GOOGLE_APPLICATION_CREDENTIALS`) would mask ordinary text."""
    return len(value) >= 8 and not value.startswith("/") and not value.isalpha()
