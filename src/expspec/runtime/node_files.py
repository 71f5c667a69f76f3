"""Making sure that a node sees the run folder as node 0 prepared it. On NFS, that can take a minute."""

import contextlib
import hashlib
import time
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.shared_folders import refresh
from expspec.core.text import display_path, duration
from expspec.plan.expectations import JOB_RUNS
from expspec.plan.plan import PLAN
from expspec.record.names import BUNDLE, RECORD
from expspec.runtime.rendezvous import Patience

VISIBLE_WITHIN_SECONDS = 180


def fingerprint(run_dir: Path) -> dict[str, tuple[int, str]]:
    """The length and the hash of each file that a node needs before it starts."""
    contents = {name: (run_dir / name).read_bytes() for name in (RECORD, f"{BUNDLE}/{PLAN}")}
    return {name: (len(content), hashlib.sha256(content).hexdigest()) for name, content in contents.items()}


def await_same(run_dir: Path, rank: int, files: dict[str, tuple[int, str]] | None, patience: Patience) -> None:
    """Wait until the files begin as node 0's `fingerprint` says. Raises RuleViolation if they never do."""
    deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
    while not all(_begins_with(run_dir / name, *start) for name, start in (files or {}).items()):
        if time.monotonic() > deadline:
            message = (
                f"Node {rank} does not see the files that node 0 wrote to {display_path(run_dir)}, after "
                f"{duration(VISIBLE_WITHIN_SECONDS)}."
            )
            fix = "Put the run folder on a file system that every node mounts at the same path."
            raise RuleViolation(JOB_RUNS.fail(message, fix=fix))
        patience()


def _begins_with(path: Path, length: int, sha256: str) -> bool:
    refresh(path.parent)
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.sha256(file.read(length)).hexdigest() == sha256
    return False
