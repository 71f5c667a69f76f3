"""Starting a run's bundle, here or through Slurm, and waiting for it."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from expspec.bundle import resume as resuming
from expspec.bundle.claim import CLAIM_VARIABLE, FolderTaken, claimed
from expspec.bundle.compiler import bundle_files
from expspec.bundle.launchers.local import how_to_start
from expspec.bundle.resume import LIFELINE, REFUSAL, REFUSAL_VARIABLE, SLURM_LOG
from expspec.bundle.storage import write_bundle
from expspec.bundle.templating import slug
from expspec.cli import slurm
from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding, Report
from expspec.core.text import display_path
from expspec.plan.allocation import has_own_python
from expspec.plan.context import ValidationContext
from expspec.plan.expectations import JOB_RUNS
from expspec.plan.validation import describe
from expspec.record.names import BUNDLE, RECORD
from expspec.record.reader import read_record
from expspec.report.text import finding_text, make_console
from expspec.spec.loader import Contract
from expspec.spec.model import Spec

RUNS = Path("runs")


class JobRefused(RuleViolation):
    """The job could not start, for the reasons that it gave."""


def require_launchable(spec: Spec) -> None:
    if instead := how_to_start(spec):
        message = "`expspec run` launches on one machine, or through Slurm, and this target is neither."
        raise ExpspecError(message, fix=f"Write the bundle with `expspec compile`. {instead}")


def run(
    context: ValidationContext, report: Report, run_dir: Path | None, *, resume: bool, offline: bool
) -> tuple[Path, Report | None]:
    """Claim a run folder, write the bundle into it, and run that to its end.

    Returns the folder, and a report unless the job wrote a record to verify. `report` is that of the validation.
    """
    contract = context.contract
    assert context.batch is not None, "a batch that does not split fails a rule"
    with contextlib.ExitStack() as claim:
        token = None
        if run_dir is None:
            run_dir, token = _default_folder(slug(contract.spec.name), resume, claim)
        if queued := slurm.queued_job(run_dir, resume):
            claim.close()
            return run_dir, follow(contract, run_dir, queued)
        record = resuming.earlier_launches(run_dir, resume)
        if record is not None:
            resuming.require_same(record, contract, context.batch)
            if record.finished:
                print(f"The run in {display_path(run_dir)} is finished; there is nothing to resume.", file=sys.stderr)
                return run_dir, None
            resuming.last_whole_checkpoint(record)
        token = token or claim.enter_context(claimed(run_dir))
        slurm.queued_job(run_dir, resume=False)  # again, now that nobody else can take the folder
        resuming.earlier_launches(run_dir, resume)
        write_bundle(run_dir / BUNDLE, bundle_files(context, run_dir / BUNDLE))
        _show_warnings(report)
        print(f"Launching in {display_path(run_dir)}: {describe(context)}.", file=sys.stderr)
        return run_dir, _launch(contract, run_dir, resume, offline, token, claim)


def _default_folder(name: str, resume: bool, claim: contextlib.ExitStack) -> tuple[Path, str | None]:
    """The first of NAME, NAME-2, … that is free, with its claim's token; or, to resume, the last that holds a run."""
    latest = None
    for number in itertools.count(1):
        folder = RUNS / (name if number == 1 else f"{name}-{number}")
        if not resuming.holds_no_run(folder):
            latest = folder if (folder / RECORD).exists() or (folder / resuming.SLURM_JOB).exists() else latest
        elif resume and latest:
            break
        else:
            with contextlib.suppress(FolderTaken), contextlib.ExitStack() as attempt:
                token = attempt.enter_context(claimed(folder))
                if resuming.holds_no_run(folder):
                    claim.enter_context(attempt.pop_all())
                    return folder, token
    assert latest is not None
    return latest, None


def _show_warnings(report: Report) -> None:
    """The verdict repeats them, but by then the time is spent."""
    console = make_console(sys.stderr)
    for finding in report.findings:
        if finding.status == "warn":
            console.print(finding_text(finding), end="\n\n")


def _launch(
    contract: Contract, run_dir: Path, resume: bool, offline: bool, token: str, claim: contextlib.ExitStack
) -> Report | None:
    """Raises ExpspecError, with the job's own findings, where it could not start."""
    spec, run_dir = contract.spec, run_dir.resolve()
    launches = _launches(run_dir)
    (run_dir / REFUSAL).unlink(missing_ok=True)
    variables = {REFUSAL_VARIABLE: str(run_dir / REFUSAL), CLAIM_VARIABLE: token}
    variables |= {"HF_HUB_OFFLINE": "1"} if offline else {}
    if spec.target.launcher == "slurm" and "SLURM_JOB_ID" not in os.environ:
        start, job = slurm.log_size(run_dir), slurm.submit(spec, run_dir, resume, variables)
        claim.close()  # the job's id in the folder holds it now
        return follow(contract, run_dir, job, start, launches)
    status = _run_here(spec, run_dir, resume, variables)
    if (violation := _refusal(contract, run_dir)) or _launches(run_dir) > launches:
        return violation
    if status in (3, -signal.SIGTERM, -signal.SIGINT):
        return Report([JOB_RUNS.unverified("The job was stopped before it started.", fix="Launch it again.")])
    raise ExpspecError("The job did not start, for the reason that it printed on standard error.")


def follow(contract: Contract, run_dir: Path, job: str, start: int = 0, launches: int = 0) -> Report | None:
    """Wait for a job that Slurm has. Returns None if it wrote a record to verify."""
    state = slurm.follow(job, run_dir, start, verdict=False)
    if state is None:
        fix = f"Follow it again with `expspec run SPEC --run-dir {display_path(run_dir)} --resume`."
        return Report([JOB_RUNS.unverified(f"Slurm job {job} goes on.", fix=fix)], details={"run_dir": str(run_dir)})
    if (violation := _refusal(contract, run_dir)) or _launches(run_dir) > launches:
        if state.name != "COMPLETED":  # the record cannot know of a time limit or a lost node
            print(f"Job {job} ended as {state.name}.", file=sys.stderr)
        return violation
    message = f"Slurm job {job} ended as {state.name} before the run started."
    raise ExpspecError(message, fix=f"Whatever it printed is in {display_path(run_dir / SLURM_LOG)}.")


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
    violation = json.loads(file.read_bytes())
    file.unlink()
    findings = contract.located(Finding(**finding) for finding in violation["findings"])
    if violation["code"] == 1:
        return Report(findings, "The job was refused at its start.", digest=contract.digest)
    raise JobRefused(*findings)
