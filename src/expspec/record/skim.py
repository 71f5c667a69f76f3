"""Reading only the progress of a run from its record, much faster than parsing every event."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.findings import Updates
from expspec.record.reader import json_object

_STEP = re.compile(rb'\{"event":"step","step":(\d{1,18}),"applied":(true|false),"effective":(true|false),.*\}\n')
_KIND = re.compile(rb'\{"event":"(\w+)"')
_READ = (b"start", b"begin", b"step", b"stop", b"pause", b"export")


@dataclass
class Skim:
    """A record in brief. `plan` is the last launch's, and `ending` its `stop` or `pause` event, or the `export`."""

    plan: dict[str, Any] | None = None
    planned_steps: int | None = None
    ending: dict[str, Any] | None = None
    steps: list[tuple[int, bool, bool]] = field(default_factory=list)
    """The number of each step that counts, and whether it was applied and effective."""

    @property
    def updates(self) -> Updates:
        return Updates(len(self.steps), sum(step[1] for step in self.steps), sum(step[2] for step in self.steps))

    def see(self, event: dict[str, Any]) -> None:
        match event:
            case {"event": "step", "step": int(step), "applied": bool(applied), "effective": bool(effective)}:
                self.steps.append((step, applied, effective))
            case {"event": "start"}:
                self.plan = event["plan"] if isinstance(event.get("plan"), dict) else None
                planned = self.plan.get("steps") if self.plan else None
                self.planned_steps, self.ending = planned if isinstance(planned, int) else None, None
            case {"event": "begin", "resumed_from": int(resumed_from), "steps": int(planned)}:
                self.steps = [step for step in self.steps if step[0] <= resumed_from]
                self.planned_steps = planned
            case {"event": "stop" | "pause" | "export"} if not self.ending or self.ending["event"] != "stop":
                self.ending = event


def skim_record(path: Path) -> Skim:
    """Read a record's progress. Damaged lines are skipped; `verify` reports them."""
    skim = Skim()
    with path.open("rb") as file:
        for line in file:
            if step := _STEP.match(line):
                skim.steps.append((int(step[1]), step[2] == b"true", step[3] == b"true"))
            elif (kind := _KIND.match(line)) is None or kind[1] in _READ:
                skim.see(json_object(line) or {})
    return skim
