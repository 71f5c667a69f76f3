"""Reading `record.jsonl`, split into the launches of one run."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from expspec.core.errors import ExpspecError
from expspec.core.findings import Updates
from expspec.record import probe  # noqa: F401  (it adds its events to KINDS)
from expspec.record.events import FORMAT, KINDS, Begin, Event, Export, InputsFound, Start, Step
from expspec.record.names import RECORD

E = TypeVar("E", bound=Event)


@dataclass
class Segment:
    """One launch of the job: the first, or a resume. `others` holds all events but the steps."""

    start: Start
    steps: list[Step] = field(default_factory=list)
    others: list[Event] = field(default_factory=list)

    @property
    def resumed_from(self) -> int | None:
        """The step that this launch resumed from, or None if it stopped before training."""
        begin = self.last(Begin)
        return None if begin is None else begin.resumed_from

    def events(self, kind: type[E]) -> list[E]:
        return [event for event in self.others if type(event) is kind]

    def last(self, kind: type[E]) -> E | None:
        return next(reversed(self.events(kind)), None)


@dataclass
class Record:
    """A run's record. `damaged` lists the unreadable lines, except a last line that a crash left incomplete."""

    path: Path
    segments: list[Segment]
    damaged: list[int]

    @property
    def steps(self) -> list[Step]:
        """The steps that led to the final weights: one that a resume replayed counts once."""
        return [step for segment, end in self._segments_with_last_step() for step in segment.steps if step.step <= end]

    @property
    def updates(self) -> Updates:
        steps = self.steps
        return Updates(len(steps), sum(s.applied for s in steps), sum(s.effective for s in steps))

    def events(self, kind: type[E]) -> list[E]:
        """The events of one kind, except those of steps that a resume repeated, and exports before an extension."""
        if kind is Export:
            return [event for segment in self.since_extension for event in segment.events(kind)]
        return [
            e
            for segment, end in self._segments_with_last_step()
            for e in segment.events(kind)
            if getattr(e, "step", 0) <= end
        ]

    def last(self, kind: type[E]) -> E | None:
        return next(reversed(self.events(kind)), None)

    @property
    def since_extension(self) -> list[Segment]:
        """The launches at the run's present length: all of them, unless it was extended."""
        extending = (index for index, segment in enumerate(self.segments) if segment.start.extends)
        return self.segments[max(extending, default=0) :]

    @property
    def inputs(self) -> InputsFound:
        """The inputs of the last launch; empty if the record has none."""
        return self.last(InputsFound) or InputsFound()

    @property
    def has_plan(self) -> bool:
        """Whether the last launch came from a spec, rather than from a script with the callback."""
        return bool(self.segments) and self.segments[-1].start.plan is not None

    @property
    def finished(self) -> bool:
        return self.last(Export) is not None

    def _segments_with_last_step(self) -> Iterator[tuple[Segment, float]]:
        resumes = [segment.resumed_from for segment in self.segments]
        for index, segment in enumerate(self.segments):
            yield segment, min((step for step in resumes[index + 1 :] if step is not None), default=math.inf)


def read_record(run_dir: Path) -> Record | None:
    """The folder's record, or None where it has none."""
    path = run_dir / RECORD
    if not path.is_file():
        return None
    record = Record(path, [], [])
    incomplete: int | None = None
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            content = json_object(line)
            if incomplete is not None and (content is None or content.get("event") != Start.kind):
                record.damaged.append(incomplete)
            incomplete = number if content is None else None
            if content is not None:
                _add(record, content, number)
    return record


def _add(record: Record, content: dict[str, Any], line: int) -> None:
    kind, version = content.get("event"), content.get("format")
    if kind == Start.kind and isinstance(version, int) and version > FORMAT:
        message = f"The record has format {version}, and this expspec reads format {FORMAT}."
        raise ExpspecError(message, fix="Upgrade expspec.", file=record.path, line=line)
    if isinstance(kind, str) and kind not in KINDS:
        return
    try:
        event = KINDS[kind].model_validate(content) if isinstance(kind, str) else None
    except ValidationError:
        event = None
    if isinstance(event, Start):
        record.segments.append(Segment(event))
    elif event is None or not record.segments:
        record.damaged.append(line)
    elif isinstance(event, Step):
        record.segments[-1].steps.append(event)
    else:
        record.segments[-1].others.append(event)


def json_object(line: bytes) -> dict[str, Any] | None:
    try:
        content = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None
