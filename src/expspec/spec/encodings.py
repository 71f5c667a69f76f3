"""The name of a text encoding, as a field's type."""

import codecs
from typing import Annotated

from pydantic import AfterValidator


def _canonical(name: str) -> str:
    """Python's own name for the encoding, so that `Windows-1252` and `cp1252` give one digest."""
    try:
        "a".encode(name)  # refuses codecs that are not for text, such as `base64`
    except (LookupError, ValueError):
        raise ValueError("must be a text encoding, such as `cp1252`, `latin-1`, `gb18030` or `shift_jis`") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_canonical)]
