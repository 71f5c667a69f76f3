"""`expspec ls`: finding the runs in a folder, and the state of each."""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from expspec.bundle.claim import is_claimed
from expspec.bundle.resume import SLURM_JOB, is_launching
from expspec.core.errors import ExpspecError
from expspec.core.findings import Updates
from expspec.core.text import display_path
from expspec.record.lineage import stored_verdict
from expspec.record.names import MODEL, RECORD
from expspec.record.purpose import Purpose, purpose_in
from expspec.record.skim import Skim, skim_record
from expspec.record.writer import is_running

MAX_DEPTH = 4
_NO_UPDATES = Updates(0, 0, 0)
State = Literal["queued", "starting", "running", "paused", "finished", "failed", "killed", "unreadable"]


@dataclass(frozen=True)
class ListedRun:
    """One run. `verdict` is the one that was saved when it finished; nothing is verified again."""

    path: str
    name: str
    state: State
    verdict: str = "unverified"
    digest: str | None = None
    updates: Updates = _NO_UPDATES
    step: int = 0
    planned_steps: int | None = None
    seconds_since_progress: float | None = None
    cause: str | None = None
    purpose: Purpose = "run"


def list_runs(folder: Path) -> list[ListedRun]:
    """The runs at and below a folder, by path."""
    if not folder.is_dir():
        raise ExpspecError(f"{display_path(folder)} is not a folder.", fix="Give a folder that contains runs.")
    return [_listed(run_dir) for run_dir in _run_folders(folder, MAX_DEPTH)]


def _run_folders(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.isfile(folder / RECORD) or os.path.isfile(folder / SLURM_JOB):
        yield folder
    elif depth and os.access(folder, os.R_OK | os.X_OK):
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if not entry.name.startswith(".") and os.path.isdir(entry)]
        for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name)):
            yield from _run_folders(folder / name, depth - 1)


def _listed(run_dir: Path) -> ListedRun:
    run, record = ListedRun(str(run_dir), run_dir.resolve().name, "unreadable"), run_dir / RECORD
    try:
        if not record.is_file():
            return (
                replace(run, state="queued") if _is_in_queue(run_dir) else replace(run, state="killed", verdict="fail")
            )
        skim, age = skim_record(record), max(0.0, time.time() - record.stat().st_mtime)
        state = _state(run_dir, skim)
    except OSError as error:
        return replace(run, cause=error.strerror)
    plan = skim.plan or {}
    name = plan["spec"].get("name") if isinstance(plan.get("spec"), dict) else None
    verdict = stored_verdict(run_dir / MODEL) if state == "finished" else None
    return replace(
        run,
        name=str(name or run.name),
        state=state,
        verdict="fail" if state in ("failed", "killed") else verdict or "unverified",
        digest=str(plan["digest"]) if "digest" in plan else None,
        updates=skim.updates,
        step=skim.steps[-1][0] if skim.steps else 0,
        planned_steps=skim.planned_steps,
        seconds_since_progress=round(age, 1),
        cause=str(skim.ending.get("message")) if skim.ending and state == "failed" else None,
        purpose=purpose_in(plan),
    )


def _state(run_dir: Path, skim: Skim) -> State:
    ending = skim.ending and skim.ending["event"]
    if ending == "export":
        return "finished"
    if not ending and is_running(run_dir):
        return "running"
    if not ending and (is_claimed(run_dir) or is_launching(run_dir)):
        return "starting"
    if _is_in_queue(run_dir):
        return "queued"
    if ending:
        return "failed" if ending == "stop" else "paused"
    # A script that uses the callback saves its own model, and so records no export.
    took_every_step = bool(skim.steps) and skim.steps[-1][0] == skim.planned_steps
    return "finished" if skim.plan is None and took_every_step else "killed"


def _is_in_queue(run_dir: Path) -> bool:
    if not (run_dir / SLURM_JOB).is_file():
        return False
    from expspec.bundle.launchers.slurm_client import SlurmJob

    return SlurmJob.active_in(run_dir) is not None
