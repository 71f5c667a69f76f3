"""Building a wheel of the running expspec, however it was installed. The same code always gives the same bytes."""

import base64
import hashlib
import io
import zipfile
from importlib import metadata
from pathlib import Path

from expspec.bundle.templating import template_folder
from expspec.core.errors import ExpspecError
from expspec.core.hashing import files_below
from expspec.core.version import __version__

WHEEL = f"expspec-{__version__}-py3-none-any.whl"
_INFO = f"expspec-{__version__}.dist-info"


def own_wheel() -> bytes:
    folders = {"expspec": Path(__file__).resolve().parents[1], "expspec/templates": template_folder()}
    files = {f"{top}/{name}": (path / name).read_bytes() for top, path in folders.items() for name in files_below(path)}
    files |= _metadata()
    listing = [f"{name},sha256={_fingerprint(content)},{len(content)}\n" for name, content in sorted(files.items())]
    files[f"{_INFO}/RECORD"] = "".join([*listing, f"{_INFO}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _metadata() -> dict[str, bytes]:
    installed = next(iter(metadata.distributions(name="expspec")), None)
    if installed is None or installed.version != __version__:
        message = f"A wheel needs the package metadata of expspec {__version__}, which this Python lacks."
        raise ExpspecError(message, fix="Run `pip install .` in the clone.")
    texts = {name: installed.read_text(name) for name in ("METADATA", "entry_points.txt", "licenses/LICENSE")}
    texts["WHEEL"] = "Wheel-Version: 1.0\nGenerator: expspec\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    return {f"{_INFO}/{name}": text.encode() for name, text in texts.items() if text}


def _fingerprint(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
