"""Recognising credentials, so that none is written to a bundle, a record or a report."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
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
    r"|(?:(?<=[?&]token=)|(?<=[?&]access_token=)|(?<=[?&]api_key=)|(?<=[?&]sig=)|(?<=Signature=))"
    r"(?=[\w%.~+/-]{0,80}\d)[\w%~+/-]{20,}"
)


@functools.lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    """Whether a key of this name holds a credential. `eos_token` and `max_tokens` do not."""
    return bool(_NAME.search(name))


def environment_secrets() -> list[str]:
    """The value of every environment variable that is named like a credential or in `target.secrets`, longest first."""
    declared = os.environ.get("EXPSPEC_SECRETS", "").split(",")
    names = (name for name in os.environ if is_secret_name(name) or name.endswith("_TOKEN") or name in declared)
    values = (os.environ[name] for name in names)
    return sorted(filter(_worth_hiding, values), key=len, reverse=True)


def redact_text(text: str, hidden: Sequence[str] | None = None) -> str:
    """Mask whatever looks like a credential, and the environment's. A caller with many texts passes those in."""
    for value in environment_secrets() if hidden is None else hidden:
        text = text.replace(value, MASK)
    return _VALUE.sub(MASK, text)


def redact_error(error: BaseException) -> str:
    """An exception's type and message, on one short line."""
    return redact_text(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")


def holds_secret(text: str, hidden: Sequence[str] | None = None) -> bool:
    return redact_text(text, hidden) != text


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
