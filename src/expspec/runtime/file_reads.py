"""Watching the files that the job opens. A pinned file must match its pin, and an unpinned one gets a warning.

This is a Python audit hook, so it does not see what a C library or a child process opens.
"""

import contextlib
import functools
import importlib.util
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any
from urllib.parse import unquote, urlsplit

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.hashing import cache_dir, sha256_file, stamps
from expspec.core.text import display_path
from expspec.plan.bundled_files import Carried
from expspec.runtime.pinned import PinnedInputs
from expspec.sources.imports import STACK_MODULES
from expspec.sources.rules import CODE_PINNED, PIN_HOLDS
from expspec.spec.loader import Contract
from expspec.spec.pins import Function, clone_top, is_url, locate

MOST_WARNINGS = 20
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/run", "/lib", "/usr/lib", "/usr/share", "/usr/include", "/usr/local/cuda")
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "TORCH_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_CREDENTIAL_FILES = ("GOOGLE_APPLICATION_CREDENTIALS", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "HF_TOKEN_PATH")


def is_library(path: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to the training stack."""
    return path.startswith(_library_folders()) or "/site-packages/" in path or "/dist-packages/" in path


@functools.cache
def _library_folders() -> tuple[str, ...]:
    """Whether a folder holds installed packages, as the folders that a cluster's modules put on PYTHONPATH do."""
    modules = (sys.modules.get(name) for name in ("os", *STACK_MODULES))
    folders = [os.path.dirname(module.__file__) for module in modules if module and module.__file__]
    folders += [entry for entry in sys.path if entry and any(Path(entry).glob("*.dist-info"))]
    folders += [
        os.path.join(prefix, part) for prefix in (sys.prefix, sys.base_prefix) for part in ("lib", "share", "ssl")
    ]
    return _as_prefixes(folders)


def _as_prefixes(folders: Iterable[str | Path]) -> tuple[str, ...]:
    return tuple(
        {os.path.join(spell(folder), "") for folder in folders for spell in (os.path.abspath, os.path.realpath)}
    )


def originals(contract: Contract, carried: Carried) -> dict[str, str]:
    """The hash of each pinned file by its path in the working tree, which the code may open instead of the copy."""
    code = contract.spec.code
    is_remote = code is not None and is_url(code.git)
    places: dict[str, tuple[str, Path]] = {}
    for field, name in carried.paths.items():
        section = contract.pinned[field]
        if isinstance(section, Function) and (section.sha256 or not is_remote):
            places[Path(name).parts[0]] = (name, contract.local(section.source_file))
    if code is not None and not is_remote and "code" in carried.tops:
        places[Path(carried.tops["code"]).parts[0]] = (carried.tops["code"], clone_top(contract.local(code.git)))
    hashes = {}
    for name, digest in carried.sha256.items():
        if place := places.get(Path(name).parts[0]):
            hashes[str(locate(place[1], os.path.relpath(name, place[0])))] = digest
    return hashes


class FileReads:
    """Collects findings about opened files. `code` has the SHA-256 of each pinned code file, bundled and original."""

    def __init__(self, pinned: PinnedInputs, code: Mapping[str, str], project: Path, run_dir: Path) -> None:
        self.pinned, self.project = pinned, os.path.realpath(project)
        self._own_code = set(code)
        self._hashes = {os.path.realpath(path): digest for path, digest in code.items()}
        self._findings: list[Finding] = []
        self._seen: set[str] = set()
        self._checked: dict[str, Any] = {}
        self._warnings, self._since, self._busy = 0, time.time() - 0.02, threading.local()
        variables = filter(None, map(os.environ.get, (*_CACHES, *_CREDENTIAL_FILES)))
        self._not_inputs = _as_prefixes([*_SYSTEM, cache_dir(), *variables])
        self._covered = _as_prefixes([run_dir, *pinned.inputs.paths.values()])
        self._temporary = _as_prefixes([tempfile.gettempdir()])

    def start(self) -> None:
        _library_folders()
        sys.addaudithook(self._on_event)

    def take(self) -> list[Finding]:
        """The findings since the last call. Failures are included, in case the user's code caught the exception."""
        findings, self._findings = self._findings, []
        return findings

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "sqlite3.connect") or getattr(self._busy, "value", False):
            return
        if not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        self._busy.value = True
        try:
            flags = arguments[2] if event == "open" else os.O_RDONLY
            with contextlib.suppress(OSError, ValueError):
                path = os.fsdecode(arguments[0])
                if event != "open" and path.startswith("file:"):  # SQLite's URI, as in `file:genes.db?mode=ro`
                    path = unquote(urlsplit(path).path)
                self._on_open(os.path.abspath(path), flags, sys._getframe(1))
        except RuleViolation as violation:
            self._findings += violation.findings
            raise
        finally:
            self._busy.value = False

    def _on_open(self, path: str, flags: int, frame: FrameType) -> None:
        if flags & (os.O_WRONLY | os.O_CREAT):
            self._seen.add(os.path.realpath(path))  # the job's own output
            return
        if path in self.pinned.owners:
            self.pinned.require_unchanged(path)
            return
        if is_library(path) or not self._is_user_code(frame):
            return
        path = importlib.util.source_from_cache(path) if "/__pycache__/" in path else path
        real = os.path.realpath(path)
        if real in self._seen or not os.path.isfile(real):
            return
        if real in self._hashes:
            self._require_pinned(real)
        elif real in self.pinned.owners:
            self.pinned.require_unchanged(real)
        elif self._is_input(path, real):
            self._seen.add(real)
            self._warn(real)

    def _is_user_code(self, frame: FrameType | None) -> bool:
        while frame is not None and frame.f_code.co_filename not in self._own_code:
            frame = frame.f_back
        return frame is not None

    def _require_pinned(self, path: str) -> None:
        if self._checked.get(path) == (stamp := stamps([Path(path)])):
            return
        if sha256_file(Path(path)) != self._hashes[path]:
            message = f"The experiment's code opened {display_path(path)}, which has changed since it was pinned."
            fix = "Restore it, or open it relative to `__file__`, which gives the bundle's copy."
            raise RuleViolation(PIN_HOLDS.fail(message, fix=fix))
        self._checked[path] = stamp

    def _is_input(self, path: str, real: str) -> bool:
        """Whether a file could be an input: not in a hidden folder, not a system file, and not a new temporary file."""
        if f"{path}/".startswith(self._covered) or f"{real}/".startswith(self._covered) or is_library(real):
            return False
        in_project = real.startswith(self.project + os.sep)
        if "/." in (real.removeprefix(self.project) if in_project else real):
            return False
        if any(f"{real}/".startswith(folder) and not self.project.startswith(folder) for folder in self._not_inputs):
            return False
        return in_project or not (real.startswith(self._temporary) and os.stat(real).st_mtime >= self._since)

    def _warn(self, path: str) -> None:
        self._warnings += 1
        if path.endswith(".py"):
            self._own_code.add(path)
            message = f"The experiment's code imported the local module {display_path(path)}, which is not pinned."
            fix = "Move it into the project and import it by a plain `import`, so that `expspec pin` finds it."
        else:
            message, fix = f"The experiment's code read {display_path(path)}, which is not pinned.", CODE_PINNED.fix
        if self._warnings == MOST_WARNINGS:
            message += " Further files are not listed."
        if self._warnings <= MOST_WARNINGS:
            self._findings.append(CODE_PINNED.warn(message, fix=fix))
