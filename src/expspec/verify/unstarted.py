"""The verdict on a run folder whose job has not opened a record: it was refused at its start, or is still waiting."""

import contextlib
import json
from pathlib import Path

from expspec.core.findings import Finding, Report
from expspec.core.text import display_path
from expspec.plan.expectations import JOB_RUNS
from expspec.plan.plan import PLAN
from expspec.record.names import BUNDLE, RECORD, REFUSAL
from expspec.spec.loader import Contract


def is_unstarted(run_dir: Path) -> bool:
    """Whether the folder has only what a launch writes before its job's start-up checks have passed."""
    names = {entry.name for entry in run_dir.iterdir() if not entry.name.startswith((".", "slurm."))}
    was_launched = (run_dir / BUNDLE / PLAN).is_file() or REFUSAL in names or any(run_dir.glob("slurm.*"))
    return was_launched and names <= {BUNDLE, REFUSAL, RECORD}


def verify_unstarted(contract: Contract, run_dir: Path) -> Report:
    details = {"run_dir": str(run_dir)}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        findings = contract.located(Finding(**f) for f in json.loads((run_dir / REFUSAL).read_bytes())["findings"])
        summary = f"The job failed its start-up checks, and trained nothing. {findings[0].message.splitlines()[0]}"
        return Report(findings, summary, digest=contract.digest, details=details)
    log = next(run_dir.glob("slurm.log"), None)
    message = (
        "The job has not started training: it is queued or starting, or it ended before or in its start-up checks."
    )
    fix = f"See `expspec ls` and {display_path(log)}." if log else "See `expspec ls`, and what the job printed."
    return Report([JOB_RUNS.unverified(message, fix=fix)], message, digest=contract.digest, details=details)
