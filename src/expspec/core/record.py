"""The run record: `record.jsonl`, one event a line, appended by the job and read by everything after it."""

import fcntl
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.findings import Updates
from expspec.core.jsonio import dumps, plain
from expspec.core.secrets import redact

FORMAT = 1
RECORD = "record.jsonl"
BUNDLE = "bundle"
MODEL = "model"
STOP_REQUEST = "stop-requested"
ALREADY_FINISHED = 10
"""The exit code with which the job's preparation tells a launcher to go straight to the verdict."""

Event = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Step:
    """One turn of the training loop, summed over all ranks.

    `signal` counts the tokens that could teach something; `cause` says why a step was not effective;
    `data` is a fingerprint of the rows that the step consumed.
    """

    step: int
    applied: bool
    effective: bool
    moved: bool
    signal: int
    tokens: int
    learning_rate: float | None = None
    grad_norm: float | None = None
    loss: float | None = None
    cause: str | None = None
    data: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)


@dataclass
class Segment:
    """One launch of the job: the first, or a resume. `events` holds all but the steps."""

    start: Event
    steps: list[Step] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    @property
    def resumed_from(self) -> int | None:
        """The step that training began after, or None for a launch that was refused before it trained."""
        begin = self.last("begin")
        return None if begin is None else int(begin.get("resumed_from", 0))

    def last(self, kind: str) -> Event | None:
        return next((event for event in reversed(self.events) if event["event"] == kind), None)


@dataclass
class Record:
    """A record as read back. `damaged` lists unreadable lines, other than one torn off by a crash."""

    path: Path
    segments: list[Segment]
    damaged: list[int]

    @property
    def steps(self) -> list[Step]:
        """The steps that led to the final weights: one that a resume replayed counts once."""
        return [step for segment, end in self._kept() for step in segment.steps if step.step <= end]

    @property
    def updates(self) -> Updates:
        steps = self.steps
        return Updates(len(steps), sum(s.applied for s in steps), sum(s.effective for s in steps))

    def events(self, kind: str) -> list[Event]:
        """Events of a kind, without those whose `step` a resume went back behind."""
        return [
            event
            for segment, end in self._kept()
            for event in segment.events
            if event["event"] == kind and event.get("step", 0) <= end
        ]

    def last(self, kind: str) -> Event | None:
        events = self.events(kind)
        return events[-1] if events else None

    @property
    def has_plan(self) -> bool:
        """Whether the last launch came from a spec. A script's own, recorded by the callback, did not."""
        return bool(self.segments) and "plan" in self.segments[-1].start

    @property
    def finished(self) -> bool:
        return self.last("export") is not None

    def _kept(self) -> Iterator[tuple[Segment, float]]:
        for index, segment in enumerate(self.segments):
            later = [s.resumed_from for s in self.segments[index + 1 :] if s.resumed_from is not None]
            yield segment, min(later, default=float("inf"))


class RecordWriter:
    """Appends events. Each reaches the operating system before the call returns, so it outlives SIGKILL."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / RECORD
        self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        size = os.fstat(self._fd).st_size
        if size and os.pread(self._fd, 1, size - 1) != b"\n":
            os.write(self._fd, b"\n")

    def write(self, kind: str, /, **values: Any) -> None:
        self._append({"event": kind, **redact(plain(values))})
        os.fsync(self._fd)

    def write_step(self, step: Step) -> None:
        self._append({"event": "step", **{name: getattr(step, name) for name in _STEP_FIELDS}})

    def claim(self) -> bool:
        """Mark the run as running for as long as this process lives. False if another process already has."""
        return _lock(self._fd, fcntl.LOCK_EX)

    def close(self) -> None:
        os.close(self._fd)

    def _append(self, event: Event) -> None:
        line = (dumps(event) + "\n").encode()
        size = os.fstat(self._fd).st_size
        try:
            while line:
                line = line[os.write(self._fd, line) :]
        except OSError:
            os.ftruncate(self._fd, size)
            raise


_MAPPINGS = {
    "inputs": ("paths", "hashes", "identities", "files", "rows"),
    "begin": ("observed",),
    "step": ("metrics",),
    "export": ("files",),
}
_STEP_FIELDS = tuple(f.name for f in fields(Step))


def is_running(run_dir: Path) -> bool:
    with (run_dir / RECORD).open("rb") as file:
        return not _lock(file.fileno(), fcntl.LOCK_SH)


def _lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # some network file systems have no locks
        return True
    return True


def read_record(run_dir: Path) -> Record | None:
    """The folder's record, or None where it has none."""
    path = run_dir / RECORD
    if not path.is_file():
        return None
    record = Record(path, [], [])
    torn: int | None = None
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            item = _parse(line)
            starts = isinstance(item, dict) and item["event"] == "start"
            if torn is not None and not starts:
                record.damaged.append(torn)
            torn = None
            if isinstance(item, dict) and starts:
                _require_known_format(item, path, number)
                record.segments.append(Segment(item))
            elif item is None or not record.segments:
                torn = number
            elif isinstance(item, Step):
                record.segments[-1].steps.append(item)
            else:
                record.segments[-1].events.append(item)
    return record


def _require_known_format(start: Event, path: Path, line: int) -> None:
    if start.get("format") != FORMAT:
        raise ExpspecError(
            f"The record has format {start.get('format')!r}, and this expspec reads format {FORMAT}.",
            fix="Upgrade expspec.",
            file=path,
            line=line,
        )


def _parse(line: bytes) -> Step | Event | None:
    try:
        event = json.loads(line)
        if not isinstance(event["event"], str) or not isinstance(event.get("step", 0), int):
            return None
        if not all(isinstance(event.get(name, {}), dict) for name in _MAPPINGS.get(event["event"], ())):
            return None
        if event["event"] != "step":
            return dict(event)
        for name in ("learning_rate", "grad_norm", "loss"):
            if event.get(name) is not None:
                event[name] = float(event[name])
        if not all(isinstance(event[name], int) for name in ("applied", "effective", "moved", "signal", "tokens")):
            return None
        return Step(**{name: event[name] for name in _STEP_FIELDS if name in event})
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
