"""The kinds of text that a site's settings take: lines, folders, names and durations."""

import re
from typing import Annotated

from pydantic import AfterValidator

_DURATION = re.compile(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]\d):([0-5]\d)")


def matching(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {wanted}")
        return text

    return AfterValidator(check)


def seconds_of(duration: str) -> int:
    match = _DURATION.fullmatch(duration)
    assert match, "the field's type has checked it"
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


Text = Annotated[str, matching(r"[^\x00]*", "text without a zero byte")]
Line = Annotated[str, matching(r"[^\x00-\x1f\x7f]+", "one line of text")]
Variable = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable")]
Folder = Annotated[str, matching(r"/[^\x00-\x1f\x7f]+", "an absolute path")]
Duration = Annotated[str, matching(_DURATION.pattern, "written as HH:MM:SS or D-HH:MM:SS")]
Name = Annotated[str, matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "lower-case letters, digits, `-` and `.`")]
