"""Launching a run: choosing and claiming its folder, submitting its bundle, and waiting for the job."""

import contextlib
import itertools
import json
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from expspec.bundle.claim import CLAIM, CLAIM_VARIABLE, FolderTaken, claimed
from expspec.bundle.compiler import bundle_files
from expspec.bundle.launchers import LAUNCHERS
from expspec.bundle.launchers.base import Job
from expspec.bundle.launchers.slurm_commands import SUBMIT_VARIABLE
from expspec.bundle.resume import REFUSAL_VARIABLE, SLURM_JOB, check_resume, earlier_launches, holds_no_run
from expspec.bundle.run_spec import run_of
from expspec.bundle.storage import write_bundle
from expspec.bundle.templating import slug
from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding, Report
from expspec.core.text import display_path
from expspec.plan.context import ValidationContext
from expspec.plan.expectations import JOB_RUNS
from expspec.plan.hardware.torch_builds import judge_installed
from expspec.plan.validation import describe
from expspec.record.names import BUNDLE, RECORD, REFUSAL
from expspec.record.purpose import NOUNS, require_same_purpose
from expspec.record.reader import read_record
from expspec.spec.loader import Contract
from expspec.spec.model import Spec

RUNS = Path("runs")
_OF_A_REFUSED_LAUNCH = (BUNDLE, CLAIM, REFUSAL)


class JobCannotStart(RuleViolation):
    """The job found that something it needs is missing. Unlike a broken rule, this makes `run` exit with 2."""


def require_launchable(spec: Spec) -> None:
    if instructions := LAUNCHERS[spec.target.launcher].how_to_start(spec):
        message = "`expspec run` cannot start this target from one machine."
        raise ExpspecError(message, fix=f"Write the bundle with `expspec compile`. {instructions}")


@dataclass
class Launch:
    """A run whose job is submitted. `job` is None if the run had already finished."""

    contract: Contract
    run_dir: Path
    job: Job | None = None
    launches_before: int = 0
    was_interrupted: bool = False
    """Whether the user stopped the job, or stopped following it."""

    def wait(self) -> Report | None:
        """Follow the job. Returns None if there is a record to verify; raises ExpspecError if it could not start."""
        if self.job is None:
            return None
        ended = self.job.follow()
        self.was_interrupted = ended is None or ended.was_interrupted
        if ended is None:
            fix = f"Follow it again with `expspec run SPEC --run-dir {display_path(self.run_dir)} --resume`."
            return Report([JOB_RUNS.unverified(f"{self.job.name} is still queued or running.", fix=fix)])
        refusal = _read_refusal(self.contract, self.run_dir)
        if refusal or _count_launches(self.run_dir) > self.launches_before:
            if ended.note:
                print(ended.note, file=sys.stderr)
            return refusal
        if ended.startup_error:
            raise ended.startup_error
        return Report([JOB_RUNS.unverified("The job was stopped before it started.", fix="Launch it again.")])


@contextlib.contextmanager
def started(
    context: ValidationContext,
    run_dir: Path | None,
    *,
    resume: bool,
    offline: bool,
    files: dict[str, bytes] | None = None,
    before_start: Callable[[], None] = lambda: None,
    detach: bool = False,
) -> Iterator[Launch]:
    """Claim a run folder, write the bundle into it, and submit the job. `files` is the bundle, if it is built already.

    A job that is not detached must be waited for inside the block, which holds the claim.
    """
    contract = context.contract
    assert context.batch is not None, "a batch that does not split fails a rule"
    with contextlib.ExitStack() as claim:
        token = None
        if run_dir is None and resume:
            run_dir = run_of(contract)
        if run_dir is None:
            parent = RUNS if context.purpose == "run" else RUNS / f".{context.purpose}"
            run_dir, token = _default_folder(parent, slug(contract.spec.name), resume, claim)
        require_same_purpose(read_record(run_dir), context.purpose)
        launches = 0
        if (job := active_job(run_dir, resume, contract.spec)) is None:
            if check_resume(run_dir, resume, contract, context.batch).finished:
                print(f"The run in {display_path(run_dir)} is finished; there is nothing to resume.", file=sys.stderr)
                yield Launch(contract, run_dir)
                return
            token = token or claim.enter_context(claimed(run_dir))
            require_still_free(run_dir, resume)
            write_bundle(run_dir / BUNDLE, files or bundle_files(context, run_dir / BUNDLE))
            before_start()
            if contract.spec.target.launcher == "slurm" and (torch := judge_installed(contract.spec)):
                print(f"warning  {torch.rule}: {torch.message} {torch.fix}", file=sys.stderr)
            what = "" if context.purpose == "run" else f" {NOUNS[context.purpose]}"
            print(f"Launching{what} in {display_path(run_dir)}: {describe(context)}.", file=sys.stderr)
            launches = _count_launches(run_dir)
            job = _submit(contract.spec, run_dir.resolve(), resume, offline, token, detach)
        if job.is_detached:
            claim.close()  # the job's id in the folder keeps other launches out
        yield Launch(contract, run_dir, job, launches)


def write_for_later(context: ValidationContext, out: Path | None = None) -> Report:
    """Write the bundle of a smoke test or a probe whose target `expspec run` cannot start, and say how to start it.

    The job gets a name of its own, and so a folder that no run and no earlier attempt has used.
    """
    spec, purpose = context.spec, context.purpose
    out = out or Path("generated", f"{slug(spec.name)}-{purpose}")
    name = f"{purpose}-{uuid.uuid4().hex[:6]}-{spec.name}"[:200]
    renamed = replace(context.contract, spec=spec.model_copy(update={"name": name}))
    launcher = LAUNCHERS[spec.target.launcher]
    wheel = launcher.starts_without_expspec and not (spec.target.install or spec.target.image)
    files = bundle_files(replace(context, contract=renamed), out, wheel=wheel)
    write_bundle(out, files)
    message = f"Wrote the bundle of {NOUNS[purpose]} to {display_path(out)}. It has not run yet."
    fix = f"{launcher.how_to_start(renamed.spec)} The job's log ends with the verdict, which is also its exit code."
    details = {"purpose": purpose, "bundle": str(out), "files": sorted(files)}
    return Report([JOB_RUNS.unverified(message, fix=fix)], message, details=details)


def active_job(run_dir: Path, resume: bool, spec: Spec | None = None) -> Job | None:
    """The folder's queued or running job, of any launcher. Without `resume`, finding one raises ExpspecError."""
    job = next(filter(None, (launcher.active_job(run_dir, spec) for launcher in LAUNCHERS.values())), None)
    if job and not resume:
        message = f"{display_path(run_dir)} belongs to {job.name}, which has not ended."
        raise ExpspecError(message, fix="Choose a new run folder, or pass `--resume` to follow that job.")
    return job


def require_still_free(run_dir: Path, resume: bool) -> None:
    """Check a folder again once it is claimed, since another launch may have got there first."""
    active_job(run_dir, resume=False)
    earlier_launches(run_dir, resume)


def _default_folder(parent: Path, name: str, resume: bool, claim: contextlib.ExitStack) -> tuple[Path, str | None]:
    """Claim the first free folder of NAME, NAME-2, …, and return it with the token. To resume, find the last run."""
    latest = None
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        if not holds_no_run(folder, _OF_A_REFUSED_LAUNCH):
            latest = folder if (folder / RECORD).exists() or (folder / SLURM_JOB).exists() else latest
        elif resume and latest:
            break
        else:
            with contextlib.suppress(FolderTaken), contextlib.ExitStack() as attempt:
                token = attempt.enter_context(claimed(folder))
                if holds_no_run(folder, _OF_A_REFUSED_LAUNCH):
                    claim.enter_context(attempt.pop_all())
                    return folder, token
    assert latest is not None
    return latest, None


def _submit(spec: Spec, run_dir: Path, resume: bool, offline: bool, token: str, detach: bool) -> Job:
    (run_dir / REFUSAL).unlink(missing_ok=True)
    variables = {REFUSAL_VARIABLE: str(run_dir / REFUSAL), CLAIM_VARIABLE: token}
    if detach:
        variables[SUBMIT_VARIABLE] = "1"
    if offline:
        variables["HF_HUB_OFFLINE"] = "1"
    return LAUNCHERS[spec.target.launcher].submit(spec, run_dir, resume, variables)


def _count_launches(run_dir: Path) -> int:
    record = read_record(run_dir)
    return len(record.segments) if record else 0


def _read_refusal(contract: Contract, run_dir: Path) -> Report | None:
    """The findings of the job's start-up checks, if they failed, with their positions in the spec."""
    file = run_dir / REFUSAL
    if not file.is_file():
        return None
    refusal = json.loads(file.read_bytes())
    if (run_dir / RECORD).exists():  # otherwise it stays, for `verify`
        file.unlink()
    findings = contract.located(Finding(**finding) for finding in refusal["findings"])
    if refusal["code"] == 1:
        return Report(findings, "The job failed its start-up checks.", digest=contract.digest)
    raise JobCannotStart(*findings)
