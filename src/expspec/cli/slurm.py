"""Submitting a run's bundle to Slurm and following its log. A Slurm bundle's launch.sh calls this module.

python -m expspec.cli.slurm BUNDLE RUN_DIR [--resume]
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from expspec.bundle import resume as resuming
from expspec.bundle.claim import CLAIM_VARIABLE, claimed
from expspec.bundle.launchers.local import VERIFYING
from expspec.bundle.storage import keep_bundle, require_intact, sources_root
from expspec.cli.caches import require_prefetched, use_caches_of
from expspec.cli.output import print_error
from expspec.core.errors import ExpspecError, RuleViolation, as_own_error
from expspec.core.text import display_path
from expspec.plan.allocation import has_own_python, require_secrets
from expspec.plan.plan import read_plan
from expspec.record.names import BUNDLE
from expspec.spec.model import Spec

LONGEST_PAUSE_SECONDS = 30
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("TIMEOUT", "FORGOTTEN"),
)


@dataclass(frozen=True)
class State:
    """A job as Slurm sees it. `code` is the script's exit code, where the script reached its own end."""

    name: str
    reason: str = ""
    code: int | None = None

    @property
    def ended(self) -> bool:
        return self.name in _ENDED


def state_of(job: str) -> State:
    """A controller that does not answer has not ended the job."""
    result = _call("scontrol", "show", "job", job)
    if result.returncode:
        return State("FORGOTTEN" if "Invalid job id" in result.stderr else "UNKNOWN")
    state = re.search(r"^\s*JobState=(\S+) Reason=(\S+)", result.stdout, re.MULTILINE)
    exited = re.search(r"^\s*Requeue=.* ExitCode=(\d+):0\b", result.stdout, re.MULTILINE)
    if state is None:
        return State("UNKNOWN")
    return State(state[1], state[2], int(exited[1]) if exited and state[1] in ("COMPLETED", "FAILED") else None)


def queued_job(run_dir: Path, resume: bool) -> str | None:
    """The folder's job, if Slurm still has it. Only `--resume` may take it up."""
    file = run_dir / resuming.SLURM_JOB
    job = file.read_text().strip() if file.is_file() and shutil.which("scontrol") else ""
    if not job.isdecimal() or state_of(job).ended:
        return None
    if not resume:
        message = f"{display_path(run_dir)} belongs to Slurm job {job}, which has not ended."
        raise ExpspecError(message, fix="Choose a new run folder, or pass `--resume` to follow that job.")
    return job


def submit(spec: Spec, run_dir: Path, resume: bool, variables: Mapping[str, str]) -> str:
    """Queue the run's own bundle, and note the job's id in the folder."""
    run_dir = run_dir.resolve()
    environment = {**os.environ, **variables, "EXPSPEC_BUNDLE": str(run_dir / BUNDLE), "EXPSPEC_VERIFY": "1"}
    if not has_own_python(spec):
        require_secrets(spec)
        environment["EXPSPEC_PYTHON"] = sys.executable
    # In a file's name Slurm expands `%`, unless the name has a backslash, which it then takes as an escape.
    log = str(run_dir / resuming.SLURM_LOG)
    log = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
    script = [str(run_dir / BUNDLE / "job.sbatch"), str(run_dir), *(["--resume"] if resume else [])]
    result = _call("sbatch", "--parsable", "--export=ALL", f"--output={log}", *script, environment=environment)
    found = re.search(r"^(\d+)(;\S+)?$", result.stdout, re.MULTILINE)
    if result.returncode or not found:
        cause = "\n".join(line.removeprefix("sbatch: error: ") for line in result.stderr.strip().splitlines())
        fix = "Check `target.slurm`, and the nodes, GPUs, `cpus_per_node` and `ram_gib` that the target asks for."
        raise ExpspecError(f"Slurm did not take the job: {cause}", fix=fix)
    (run_dir / resuming.SLURM_JOB).write_text(f"{found[1]}\n")
    return found[1]


def log_size(run_dir: Path) -> int:
    log = run_dir / resuming.SLURM_LOG
    return log.stat().st_size if log.is_file() else 0


def follow(job: str, run_dir: Path, start: int, *, verdict: bool) -> State | None:
    """Copy the log from byte `start` to standard error until the job ends, through any requeue.

    Without `verdict` the job's own report is left out. A signal ends the following, never the job, and gives None.
    """
    print(f"Following Slurm job {job}. Ctrl-C leaves it running; `scancel {job}` stops it.", file=sys.stderr)
    log = _Log(run_dir, start, verdict)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    shown_state, pause, due = "", 0.5, 0.0
    try:
        while True:
            if log.copy():  # the job is about to end
                pause, due = 0.5, 0.0
            if time.monotonic() >= due:
                state = state_of(job)
                if state.ended:
                    log.copy()
                    return state
                if state.name != shown_state and state.name in ("PENDING", "RUNNING", "SUSPENDED"):
                    reason = "" if state.reason == "None" else f" ({state.reason})"
                    print(f"Job {job} is {state.name.lower()}{reason}.", file=sys.stderr)
                    shown_state, pause = state.name, 0.5
                pause = min(pause * 1.3, LONGEST_PAUSE_SECONDS)
                due = time.monotonic() + pause
            time.sleep(0.25)
    except KeyboardInterrupt:
        return None
    finally:
        signal.signal(signal.SIGTERM, before)


@dataclass
class _Log:
    run_dir: Path
    position: int
    verdict: bool
    muted: bool = False

    def copy(self) -> bool:
        """Print the new whole lines. True if the job has just begun to verify."""
        if log_size(self.run_dir) <= self.position:
            return False
        with (self.run_dir / resuming.SLURM_LOG).open("rb") as file:
            file.seek(self.position)
            new = file.read()
        new = new[: new.rfind(b"\n") + 1]
        self.position += len(new)
        lines = new.decode(errors="replace").split("\n")[:-1]
        for line in lines:
            if not self.muted:
                print(line, file=sys.stderr, flush=True)
            self.muted |= line == VERIFYING and not self.verdict
        return VERIFYING in lines


def _call(*command: str, environment: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    if shutil.which(command[0]) is None:
        fix = "Launch from a login node of the cluster, or compile here and submit the bundle's job.sbatch there."
        raise ExpspecError(f"This machine has no `{command[0]}`.", fix=fix)
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )


def _launch(bundle: Path, run_dir: Path, resume: bool) -> int:
    plan, start = read_plan(bundle), log_size(run_dir)
    if (job := queued_job(run_dir, resume)) is None:
        require_intact(bundle)
        use_caches_of(plan.spec)
        require_prefetched(plan.contract)
        if record := resuming.earlier_launches(run_dir, resume):
            resuming.require_same(record, plan.contract, plan.batch)
        if record and record.finished:
            return subprocess.call([sys.executable, "-P", "-m", "expspec", "verify", bundle, run_dir])
        with claimed(run_dir) as token:
            queued_job(run_dir, resume=False)  # again, now that nobody else can take the folder
            resuming.earlier_launches(run_dir, resume)
            keep_bundle(bundle, run_dir / BUNDLE, sources_root(plan.contract))
            job = submit(plan.spec, run_dir, resume, {CLAIM_VARIABLE: token})
    state = follow(job, run_dir, start, verdict=True)
    if state is None or state.code is None:
        print(f"Job {job} {f'ended as {state.name}' if state else 'goes on'}, without a verdict.", file=sys.stderr)
        return 3
    return state.code


def main(arguments: list[str]) -> int:
    try:
        return _launch(Path(arguments[0]).resolve(), Path(arguments[1]).resolve(), "--resume" in arguments[2:])
    except (ExpspecError, OSError) as error:
        print_error(as_own_error(error), as_json=False)
        return 1 if isinstance(error, RuleViolation) else 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
