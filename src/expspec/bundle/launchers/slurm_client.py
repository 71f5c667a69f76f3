"""Submitting a run's bundle with sbatch, and following the job's state and log."""

import re
import shutil
import signal
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from expspec.bundle.environment import require_secrets
from expspec.bundle.launchers.base import JobExit
from expspec.bundle.launchers.scripts import VERIFYING
from expspec.bundle.launchers.signals import handling
from expspec.bundle.launchers.slurm_commands import SUBMIT_VARIABLE, call, cluster_options, outside_allocation
from expspec.bundle.launchers.slurm_queue import queued_job
from expspec.bundle.resume import SLURM_CLUSTER, SLURM_JOB, SLURM_LOG
from expspec.core.errors import ExpspecError
from expspec.core.shared_folders import refresh
from expspec.core.text import display_path
from expspec.plan.allocation import has_own_python
from expspec.record.names import BUNDLE
from expspec.spec.model import Spec

MAX_POLL_SECONDS = 30
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("TIMEOUT", "FORGOTTEN"),
)


@dataclass(frozen=True)
class JobState:
    """A job's state in Slurm. `exit_code` is set only if the script ran to its own end."""

    name: str
    reason: str = ""
    exit_code: int | None = None
    log: str = ""

    @property
    def ended(self) -> bool:
        return self.name in _ENDED


class SlurmJob:
    """A submitted job. Its id is stored in the run folder, and its output goes to a log there."""

    is_detached = True

    def __init__(self, job_id: str, cluster: str | None, run_dir: Path, log_position: int = 0) -> None:
        self.id: str | None = job_id
        self._options, self._run_dir = cluster_options(cluster), run_dir
        self.name = f"Slurm job {job_id}" + (f" on {cluster}" if self._options else "")
        self._log, self._log_position, self._muted = run_dir / SLURM_LOG, log_position, False

    @classmethod
    def active_in(cls, run_dir: Path) -> Self | None:
        """The job that the folder names, unless it has ended."""
        job_id = _word_in(run_dir / SLURM_JOB, r"[0-9]+(_[0-9]+)?")
        if not job_id or not shutil.which("scontrol"):
            return None
        job = cls(job_id, _word_in(run_dir / SLURM_CLUSTER, r"[\w.-]+"), run_dir)
        return None if job.state().ended else job

    @classmethod
    def queued_for(cls, run_dir: Path, spec: Spec) -> Self | None:
        """A job that was submitted for the folder with plain `sbatch`, and has not ended."""
        job = cls(*found, run_dir) if (found := queued_job(run_dir, spec)) else None
        return job if job and not job.state().ended else None

    @classmethod
    def submit(cls, spec: Spec, run_dir: Path, resume: bool, variables: Mapping[str, str]) -> Self:
        """Queue the bundle in `run_dir`, which must be an absolute path."""
        environment = outside_allocation() | {
            name: value for name, value in variables.items() if name != SUBMIT_VARIABLE
        }
        environment |= {"EXPSPEC_BUNDLE": str(run_dir / BUNDLE), "EXPSPEC_VERIFY": "1"}
        if not has_own_python(spec):
            require_secrets(spec)
            environment["EXPSPEC_PYTHON"] = sys.executable
        # Slurm expands `%` in a file name, unless the name has a backslash, which it then reads as an escape.
        log, log_position = str(run_dir / SLURM_LOG), _size(run_dir / SLURM_LOG)
        log = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
        script = [str(run_dir / BUNDLE / "job.sbatch"), str(run_dir), *(["--resume"] if resume else [])]
        result = call("sbatch", "--parsable", "--export=ALL", f"--output={log}", *script, environment=environment)
        found = re.search(r"^(\d+)(?:;(\S+))?$", result.stdout, re.MULTILINE)
        if result.returncode or not found:
            cause = "\n".join(line.removeprefix("sbatch: error: ") for line in result.stderr.strip().splitlines())
            fix = "Check `target.slurm`, and the nodes, GPUs, `cpus_per_node` and `ram_gib` that the target asks for."
            if re.search(r"gres|gpu", cause, re.IGNORECASE):
                fix += " `slurm.gpu_flag` and `slurm.gres` say how GPUs are requested."
            raise ExpspecError(f"Slurm rejected the job: {cause}", fix=fix)
        if found[2]:
            (run_dir / SLURM_CLUSTER).write_text(f"{found[2]}\n")
        elif _word_in(run_dir / SLURM_JOB, r".+") != found[1]:  # unless the job has already started, and written it
            (run_dir / SLURM_CLUSTER).unlink(missing_ok=True)
        (run_dir / SLURM_JOB).write_text(f"{found[1]}\n")
        return cls(found[1], found[2], run_dir, log_position)

    def state(self) -> JobState:
        """Ask scontrol. If the controller does not answer, the state is UNKNOWN, which does not count as ended."""
        result = call("scontrol", *self._options, "show", "job", str(self.id))
        if result.returncode:
            return JobState("FORGOTTEN" if "Invalid job id" in result.stderr else "UNKNOWN")
        state = re.search(r"^\s*JobState=(\S+) Reason=(\S+)", result.stdout, re.MULTILINE)
        exited = re.search(r"^\s*Requeue=.* ExitCode=(\d+):0\b", result.stdout, re.MULTILINE)
        if state is None:
            return JobState("UNKNOWN")
        code = int(exited[1]) if exited and state[1] in ("COMPLETED", "FAILED") else None
        log = re.search(r"^\s*StdOut=(.+)", result.stdout, re.MULTILINE)
        return JobState(state[1], state[2], code, log[1] if log else "")

    def skip_earlier_output(self) -> None:
        self._log_position = _size(self._log)

    def follow(self) -> JobExit | None:
        if (state := self.wait(show_verdict=False)) is None:
            return None
        message = f"{self.name} ended as {state.name} before the run started."
        error = ExpspecError(message, fix=f"Its output is in {display_path(self._log)}.")
        return JobExit(error, note=None if state.name == "COMPLETED" else f"Job {self.id} ended as {state.name}.")

    def wait(self, *, show_verdict: bool) -> JobState | None:
        """Copy the log to standard error until the job ends, through any requeue.

        Ctrl-C or SIGTERM leaves the job running, and returns None.
        """
        cancel = " ".join(["scancel", *self._options, str(self.id)])
        print(f"Following {self.name}. Ctrl-C leaves it running; `{cancel}` stops it.", file=sys.stderr)
        shown_state, interval, next_poll = "", 0.5, 0.0
        try:
            with handling(signal.SIGTERM, signal.default_int_handler):
                while True:
                    if VERIFYING in self._print_new_lines(show_verdict):  # the job is about to end
                        interval, next_poll = 0.5, 0.0
                    if time.monotonic() >= next_poll:
                        state = self.state()
                        refresh(self._run_dir)
                        self._find_log(state)
                        if state.ended:
                            self._print_new_lines(show_verdict)
                            return state
                        if state.name != shown_state and state.name in ("PENDING", "RUNNING", "SUSPENDED"):
                            reason = "" if state.reason == "None" else f" ({state.reason})"
                            print(f"Job {self.id} is {state.name.lower()}{reason}.", file=sys.stderr)
                            shown_state, interval = state.name, 0.5
                        interval = min(interval * 1.3, MAX_POLL_SECONDS)
                        next_poll = time.monotonic() + interval
                    time.sleep(0.25)
        except KeyboardInterrupt:
            return None

    def _find_log(self, state: JobState) -> None:
        """Follow the output of a job that plain `sbatch` queued, which is wherever its user sent it."""
        log = Path(state.log)
        if log.name != SLURM_LOG and log != self._log and log.is_file():
            self._log, self._log_position = log, 0

    def _print_new_lines(self, show_verdict: bool) -> list[str]:
        if _size(self._log) <= self._log_position:
            return []
        with self._log.open("rb") as file:
            file.seek(self._log_position)
            new = file.read()
        new = new[: new.rfind(b"\n") + 1]
        self._log_position += len(new)
        lines = new.decode(errors="replace").split("\n")[:-1]
        for line in lines:
            if not self._muted:
                print(line, file=sys.stderr, flush=True)
            self._muted |= line == VERIFYING and not show_verdict
        return lines


def _word_in(file: Path, pattern: str) -> str | None:
    word = file.read_text(errors="replace").strip() if file.is_file() else ""
    return word if re.fullmatch(pattern, word) else None


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0
