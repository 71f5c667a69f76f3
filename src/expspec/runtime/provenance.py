"""The `start` event of a launch: its time and software versions."""

import json
import platform
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from expspec.core.hashing import hash_files, sha256_listing
from expspec.core.version import __version__
from expspec.plan.requirements import installed
from expspec.record.events import FORMAT, Release, Start

_ALWAYS = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers", "safetensors", "numpy")


def start_event(packages: Iterable[str] = (), **launch: Any) -> Start:
    """The event. For a launch from a spec, `launch` has the plan and the step to resume from."""
    return Start(
        format=FORMAT,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        expspec=Release(version=__version__, sha256=_source_hash(), commit=_commit()),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        packages=installed(sorted({*_ALWAYS, *packages})),
        **launch,
    )


def _source_hash() -> str:
    package = Path(__file__).resolve().parents[1]
    names = [path.relative_to(package).as_posix() for path in package.rglob("*.py")]
    return sha256_listing(hash_files(package, names))


def _commit() -> str | None:
    """expspec's own commit, if pip installed it from a git URL."""
    try:
        origin = json.loads(metadata.distribution("expspec").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        return None
    return origin.get("vcs_info", {}).get("commit_id")
