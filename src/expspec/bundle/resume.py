"""Checking whether a run can be resumed, and from which checkpoint."""

import contextlib
import fcntl
import platform
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from expspec.bundle.claim import CLAIM
from expspec.bundle.extension import obstacle, planned_steps
from expspec.bundle.layout import check_layout
from expspec.bundle.storage import require_replaceable
from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding
from expspec.core.hashing import files_below, hash_files, sha256_file
from expspec.core.jsonio import canonical
from expspec.core.secrets import redact
from expspec.core.staging import is_scratch_of
from expspec.core.text import display_path, join_words
from expspec.core.version import __version__
from expspec.plan.batch import Batch
from expspec.plan.expectations import RESUMABLE
from expspec.plan.extension import LENGTH, changed_fields
from expspec.plan.methods import method_of
from expspec.plan.plan import PLAN, Plan, plan_from_json
from expspec.plan.requirements import installed
from expspec.record.events import Checkpoint, SavedFile, ShorterRun, Start
from expspec.record.names import BUNDLE, RECORD, REFUSAL, checkpoint_name
from expspec.record.reader import Record, read_record
from expspec.record.versions import launch_versions, version_changes
from expspec.record.writer import is_running
from expspec.spec.credentials import stored_secrets
from expspec.spec.loader import Contract

HASHED_UP_TO = 1 << 30
SLURM_LOG, SLURM_JOB = "slurm.log", "slurm.job"
SLURM_CLUSTER, SLURM_REQUEUES = "slurm.cluster", "slurm.requeues"
# `expspec run` gives the job a file for failed start-up checks, and a pipe that closes if the command is killed.
REFUSAL_VARIABLE, LIFELINE = "EXPSPEC_REFUSAL", "EXPSPEC_LIFELINE"
_BEFORE_THE_RECORD = (BUNDLE, CLAIM, SLURM_LOG, SLURM_JOB, SLURM_CLUSTER, SLURM_REQUEUES, REFUSAL)


@dataclass(frozen=True)
class ResumePoint:
    """Where a launch starts: after `step` of the run in `record`, which is None for a new run.

    `extends` describes the run so far, if the launch makes it longer.
    """

    record: Record | None
    step: int = 0
    warnings: list[Finding] = field(default_factory=list)
    extends: ShorterRun | None = None

    @property
    def finished(self) -> bool:
        return self.record is not None and self.record.finished and self.extends is None


def check_resume(run_dir: Path, resume: bool, contract: Contract, batch: Batch) -> ResumePoint:
    """Check that a launch may use the run folder, and find its checkpoint. Raises ExpspecError if it may not."""
    record = earlier_launches(run_dir, resume)
    if record is None:
        return ResumePoint(None)
    if not record.segments:
        return ResumePoint(record)
    if not record.has_plan:
        raise ExpspecError(f"{display_path(run_dir)} was not launched from a spec.", fix="Resume it as it was started.")
    before, spec = plan_from_json(record.segments[-1].start.plan, record.path), contract.spec
    shorter, steps = planned_steps(record, before.spec, before.batch), planned_steps(record, spec, before.batch)
    is_extension = steps > shorter > 0 and changed_fields(before.contract, contract).keys() <= LENGTH
    if not is_extension:
        _require_same_experiment(before, contract)
        if record.finished:
            return ResumePoint(record)
    layout = check_layout(record, before, contract, batch) if record.events(Checkpoint) else []
    if not is_extension and not any(segment.start.extends for segment in record.segments):
        step, warnings = last_whole_checkpoint(record)
        return ResumePoint(record, step, warnings + layout)
    # The last checkpoint of the shorter run may lie inside a rollout, which no checkpoint contains.
    rollout = method_of(spec).steps_per_rollout(batch)
    step, warnings = last_whole_checkpoint(record, lambda step: step % rollout == 0 or step == steps)
    warnings += layout
    if not is_extension:
        return ResumePoint(record, step, warnings)
    if refusal := obstacle(record, spec, shorter, steps, step):
        raise RuleViolation(*contract.located([refusal]))
    return ResumePoint(record, step, warnings, ShorterRun(steps=shorter, digest=before.contract.digest))


def holds_no_run(run_dir: Path, also: Collection[str] = (BUNDLE, CLAIM)) -> bool:
    """Whether a folder has only the names in `also`, and leftovers of a launch killed before its first event."""

    def is_leftover(entry: Path) -> bool:
        is_partial_record = entry.name == RECORD and b"\n" not in entry.read_bytes()
        return entry.name in also or is_partial_record or is_scratch_of(entry, BUNDLE)

    return not run_dir.exists() or (run_dir.is_dir() and all(map(is_leftover, run_dir.iterdir())))


def earlier_launches(run_dir: Path, resume: bool) -> Record | None:
    """The record to resume, or None if the folder is free. Raises ExpspecError if it cannot be used."""
    if run_dir.exists() and not run_dir.is_dir():
        raise ExpspecError(f"{display_path(run_dir)} is a file.", fix="Choose another run folder.")
    if holds_no_run(run_dir, _BEFORE_THE_RECORD):
        require_replaceable(run_dir / BUNDLE)
        return None
    if (record := read_record(run_dir)) is None:
        what = f"has no {RECORD} to resume from" if resume else "is not empty"
        raise ExpspecError(f"{display_path(run_dir)} {what}.", fix="Choose a new run folder.")
    if not resume:
        raise ExpspecError(
            f"{display_path(run_dir)} already holds a run.", fix="Choose a new run folder, or pass `--resume`."
        )
    if is_running(run_dir) or is_launching(run_dir):
        raise ExpspecError(f"The run in {display_path(run_dir)} is still going.", fix="Wait for it, or stop it first.")
    return record


@contextlib.contextmanager
def launching(run_dir: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Lock a prepared run, to cover the minutes before rank 0 locks the record."""
    with (run_dir / BUNDLE / PLAN).open("r+b" if kind == fcntl.LOCK_EX else "rb") as file:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ExpspecError(
                f"Another launch is using {display_path(run_dir)}.", fix="Wait for it, or stop it first."
            ) from None
        except OSError:  # some network file systems have no locks
            pass
        yield


def is_launching(run_dir: Path) -> bool:
    try:
        with contextlib.suppress(OSError), launching(run_dir, fcntl.LOCK_SH):
            pass
    except ExpspecError:
        return True
    return False


def _require_same_experiment(before: Plan, contract: Contract) -> None:
    changes, findings = changed_fields(before.contract, contract), []
    for path, (was, now) in changes.items():
        message = f"The run was launched with `{path}` {canonical(was)}, and it is now {canonical(now)}."
        fix = "Resume with the spec.yaml in the run folder, or start a new run in another folder."
        if path in LENGTH:
            fix = f"A run can be made longer, if nothing else changes, but not shorter. {fix}"
        findings.append(RESUMABLE.fail(message, fix=fix, field=path, expected=was, observed=now))
    if findings:
        hidden = stored_secrets(before.spec, contract.spec)
        raise RuleViolation(*contract.located(redact(findings, hidden) if hidden else findings))


def manifest(folder: Path) -> dict[str, SavedFile]:
    """List a checkpoint's files with their sizes and hashes. Large files get no hash, which would delay training."""
    sizes = {name: (folder / name).stat().st_size for name in files_below(folder)}
    hashes = hash_files(folder, [name for name, size in sizes.items() if size <= HASHED_UP_TO])
    return {name: SavedFile(bytes=size, sha256=hashes.get(name)) for name, size in sizes.items()}


def altered(folder: Path, files: Mapping[str, SavedFile]) -> list[str]:
    """The files of a manifest that are missing or have changed."""

    def matches(path: Path, entry: SavedFile) -> bool:
        same_size = path.is_file() and path.stat().st_size == entry.bytes
        return same_size and (entry.sha256 is None or entry.sha256 == sha256_file(path))

    return [name for name, entry in files.items() if not matches(folder / name, entry)]


def last_whole_checkpoint(
    record: Record, is_usable: Callable[[int], bool] = lambda step: True
) -> tuple[int, list[Finding]]:
    """The step of the newest intact checkpoint (0 if there is none), and warnings about resuming from it."""
    warnings: list[Finding] = []
    for event in reversed(record.events(Checkpoint)):
        folder = record.path.parent / checkpoint_name(event.step)
        if not folder.is_dir() or not is_usable(event.step):
            continue
        damaged = altered(folder, event.files)
        lost_state = damaged and all(_is_training_state(name) and not (folder / name).exists() for name in damaged)
        if lost_state or not any(map(_is_training_state, event.files)):
            message = (
                f"{display_path(folder)} lacks {join_words(damaged, 'and') or 'the optimizer state'}, so the "
                "optimizer would restart from scratch."
            )
            fix = "Restore the file, or delete this checkpoint to continue from the one before it."
            raise RuleViolation(RESUMABLE.fail(message, fix=fix))
        if not damaged:
            saved_by = next(s for s in reversed(record.segments) if event in s.events(Checkpoint))
            return event.step, [*warnings, *_version_warnings(saved_by.start)]
        message = (
            f"{display_path(folder)} is skipped: {join_words(damaged, 'and')} changed or went missing after the save."
        )
        warnings.append(RESUMABLE.warn(message, fix="Its steps are trained again."))
    return 0, warnings


def _version_warnings(start: Start) -> Iterator[Finding]:
    """Warn if this Python has other package versions than the launch that saved the checkpoint."""
    current = {name: version for name, version in installed(start.packages).items() if version}
    current |= {"expspec": __version__, "python": platform.python_version()}
    if changes := version_changes(launch_versions(start), current):
        listed = ", ".join(f"{change.name} {change.before} → {change.after}" for change in changes)
        yield RESUMABLE.warn(
            f"The run resumes on other package versions than its checkpoint was saved with: {listed}.",
            fix="To get the same weights as an uninterrupted run, install the earlier versions before you resume.",
            expected={change.name: change.before for change in changes},
            observed={change.name: change.after for change in changes},
        )


def _is_training_state(name: str) -> bool:
    return any(word in name for word in ("optim", "scheduler", "rng_state", "scaler"))
