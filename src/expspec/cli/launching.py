"""Starting a run's bundle, here or through Slurm, and waiting for it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from expspec.cli import slurm
from expspec.core.errors import ExpspecError, Refusal
from expspec.core.findings import Finding, Report
from expspec.core.record import BUNDLE, read_record
from expspec.core.text import shown
from expspec.plan.allocation import has_own_python
from expspec.plan.expectations import JOB_RUNS
from expspec.plan.resume import LIFELINE, REFUSAL, REFUSAL_VARIABLE, SLURM_LOG
from expspec.render.launcher import how_to_start
from expspec.spec.loader import Contract
from expspec.spec.model import Spec


def require_launchable(spec: Spec) -> None:
    if instead := how_to_start(spec):
        message = "`expspec run` launches on one machine, or through Slurm, and this target is neither."
        raise ExpspecError(message, fix=f"Write the bundle with `expspec compile`. {instead}")


def launch(contract: Contract, run_dir: Path, *, resume: bool, offline: bool) -> Report | None:
    """Run the bundle in `run_dir` to its end. None where the record has the story; otherwise what to report.

    Raises ExpspecError, with the job's own findings, where it could not start.
    """
    spec, run_dir = contract.spec, run_dir.resolve()
    launches = _launches(run_dir)
    (run_dir / REFUSAL).unlink(missing_ok=True)
    variables = {REFUSAL_VARIABLE: str(run_dir / REFUSAL), **({"HF_HUB_OFFLINE": "1"} if offline else {})}
    if spec.target.launcher == "slurm" and "SLURM_JOB_ID" not in os.environ:
        start = slurm.log_size(run_dir)
        return follow(contract, run_dir, slurm.submit(spec, run_dir, resume, variables), start, launches)
    status = _run_here(spec, run_dir, resume, variables)
    if (refusal := _refusal(contract, run_dir)) or _launches(run_dir) > launches:
        return refusal
    if status in (3, -signal.SIGTERM, -signal.SIGINT):
        return Report([JOB_RUNS.unverified("The job was stopped before it started.", fix="Launch it again.")])
    raise ExpspecError("The job did not start, for the reason that it printed on standard error.")


def follow(contract: Contract, run_dir: Path, job: str, start: int = 0, launches: int = 0) -> Report | None:
    """Like `launch`, for a job that Slurm already has."""
    state = slurm.follow(job, run_dir, start, verdict=False)
    if state is None:
        fix = f"Follow it again with `expspec run SPEC --run-dir {shown(run_dir)} --resume`."
        return Report([JOB_RUNS.unverified(f"Slurm job {job} goes on.", fix=fix)], details={"run_dir": str(run_dir)})
    if (refusal := _refusal(contract, run_dir)) or _launches(run_dir) > launches:
        if state.name != "COMPLETED":  # the record cannot know of a time limit or a lost node
            print(f"Job {job} ended as {state.name}.", file=sys.stderr)
        return refusal
    message = f"Slurm job {job} ended as {state.name} before the run started."
    raise ExpspecError(message, fix=f"Whatever it printed is in {shown(run_dir / SLURM_LOG)}.")


def _run_here(spec: Spec, run_dir: Path, resume: bool, variables: dict[str, str]) -> int:
    """SIGTERM is passed on, Ctrl-C reaches the script from the terminal, and SIGKILL closes the lifeline."""
    environment = os.environ | variables | {"EXPSPEC_VERIFY": "0"}
    if not has_own_python(spec):
        environment["EXPSPEC_PYTHON"] = sys.executable
    lifeline = os.pipe()
    if spec.target.launcher == "local":
        environment[LIFELINE] = str(lifeline[0])
    command = ["bash", str(run_dir / BUNDLE / "launch.sh"), str(run_dir), *(["--resume"] if resume else [])]
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=2, pass_fds=lifeline[:1]) as job:
        before = {
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: job.terminate()),
            signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        }
        try:
            return job.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            for end in lifeline:
                os.close(end)


def _launches(run_dir: Path) -> int:
    record = read_record(run_dir)
    return len(record.segments) if record else 0


def _refusal(contract: Contract, run_dir: Path) -> Report | None:
    """The findings with which the job refused to start, placed in the spec."""
    file = run_dir / REFUSAL
    if not file.is_file():
        return None
    refusal = json.loads(file.read_bytes())
    file.unlink()
    findings = contract.located(Finding(**finding) for finding in refusal["findings"])
    if refusal["code"] == 1:
        return Report(findings, "The job was refused at its start.", digest=contract.digest)
    raise Refusal(*findings)
