"""The facts that open each segment of a record: when, and with which software."""

import json
import platform
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from expspec.core.hashing import hash_files, sha256_listing
from expspec.core.record import FORMAT
from expspec.core.version import __version__

_ALWAYS = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers", "safetensors", "numpy")


def installed(packages: Iterable[str]) -> dict[str, str | None]:
    versions: dict[str, str | None] = {}
    for package in packages:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def opening(packages: Iterable[str] = ()) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "expspec": {"version": __version__, "sha256": _source_hash(), "commit": _commit()},
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "packages": installed(sorted({*_ALWAYS, *packages})),
    }


def _source_hash() -> str:
    package = Path(__file__).resolve().parents[1]
    names = [path.relative_to(package).as_posix() for path in package.rglob("*.py")]
    return sha256_listing(hash_files(package, names))


def _commit() -> str | None:
    """Known where pip installed expspec from a git URL."""
    try:
        origin = json.loads(metadata.distribution("expspec").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        return None
    return origin.get("vcs_info", {}).get("commit_id")
