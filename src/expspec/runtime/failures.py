"""Recording the exception that ended a rank as one finding."""

import contextlib
import errno
import re
import shutil
import sys
import traceback
from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding
from expspec.core.secrets import redact_error, redact_text
from expspec.core.text import display_path
from expspec.plan.expectations import JOB_RUNS
from expspec.record.events import Checkpoint
from expspec.record.handover import has_failed
from expspec.record.names import MODEL, checkpoint_name
from expspec.record.reader import read_record
from expspec.runtime.job import Job
from expspec.runtime.out_of_memory import out_of_memory
from expspec.runtime.prepare import say

ERROR_FILE = "error.txt"
PARTIAL_MODEL = f"{MODEL}.partial"

# torch.save says only that its archive is at an unexpected position.
_WRITE_FAILED = re.compile(
    r"No space left|quota exceeded|File too large|unexpected pos|file write failed|iostream error"
)
_LOST_PEER = re.compile(r"Connection (reset|closed) by peer|remote process exited|Broken pipe")


class UserCodeError(Exception):
    """A reward raised an exception (the `__cause__`), or returned something that the trainer cannot use."""

    def __init__(self, message: str, fix: str | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.fix, self.field = fix, field


def record_failure(job: Job, error: BaseException) -> None:
    """Write the failure to the record. Any rank may fail on its own, so every rank does this.

    The verdict reports the cause later, so it is printed here only if it cannot be written.
    """
    if _LOST_PEER.search(str(error)) and has_failed(job.run_dir):
        with contextlib.suppress(OSError):
            job.writer.fail()  # another rank failed first, and has said why
        return
    violation = next((cause for cause in _chain(error) if isinstance(cause, ExpspecError)), None)
    findings = violation.findings if violation else [_crash(job, error)]
    try:
        job.writer.fail(*findings)
    except OSError:
        say(*findings)
    sys.stderr.flush()


def _crash(job: Job, error: BaseException) -> Finding:
    is_full = _is_disk_full(error) and not isinstance(error, UserCodeError)
    if is_full:
        _remove_unfinished_saves(job.run_dir)
    with contextlib.suppress(OSError):
        (job.run_dir / ERROR_FILE).write_text(redact_text("".join(traceback.format_exception(error))))
    if is_full:
        message = (
            f"The disk is full, or a quota is reached: a file in {display_path(job.run_dir)} could not be written."
        )
        return JOB_RUNS.fail(message, fix="Free some space, and launch again with `--resume`.")
    cause = error.__cause__ if isinstance(error, UserCodeError) else error
    frames = traceback.extract_tb(cause.__traceback__) if cause else []
    own = [frame for frame in frames if frame.filename in job.inputs.code]
    place = {"file": display_path(own[-1].filename), "line": own[-1].lineno} if own else {}
    fix = f"The traceback is in {display_path(job.run_dir / ERROR_FILE)}."
    if isinstance(error, UserCodeError):
        return JOB_RUNS.fail(str(error), fix=error.fix or fix, field=error.field, **place)
    if finding := out_of_memory(job, error, fix):
        return JOB_RUNS.fail(finding.message, fix=finding.fix, **place)
    if own:
        named = [frame.name for frame in own if not frame.name.startswith("<")]
        culprit = f"`{named[0]}`" if named and own[0].name != "<module>" else f"Importing {Path(own[0].filename).name}"
        return JOB_RUNS.fail(f"{culprit} raised {redact_error(error)}", fix=fix, **place)
    return JOB_RUNS.fail(f"The job ended with {redact_error(error)}", fix=fix)


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def _is_disk_full(error: BaseException) -> bool:
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return any(getattr(cause, "errno", None) in codes or _WRITE_FAILED.search(str(cause)) for cause in _chain(error))


def _remove_unfinished_saves(run_dir: Path) -> None:
    """Delete partial saves. They are unusable, and deleting them frees space to record the failure."""
    record = read_record(run_dir)
    saved = {checkpoint_name(event.step) for event in record.events(Checkpoint)} if record else set()
    last = record.steps[-1].step if record and record.steps else 0
    for name in {PARTIAL_MODEL, checkpoint_name(last)} - saved:
        shutil.rmtree(run_dir / name, ignore_errors=True)
