"""Writing to the record from the ranks of a job."""

import os
import sys
from pathlib import Path

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding
from expspec.core.text import display_path
from expspec.record.events import Event, Noted, Stop, StoredFinding
from expspec.record.handover import collect, hand_over
from expspec.record.writer import RecordWriter


class RankWriter:
    """A record writer that every rank may call. Only rank 0 writes to the file."""

    def __init__(self, run_dir: Path, is_main: bool | None = None) -> None:
        self.run_dir = run_dir
        self.is_main = os.environ.get("RANK", "0") == "0" if is_main is None else is_main
        self._writer = RecordWriter(run_dir) if self.is_main else None
        if self._writer and not self._writer.claim():
            raise ExpspecError(
                f"Another job is writing to {display_path(run_dir)}.", fix="Wait for it, or stop it first."
            )

    def write(self, event: Event) -> None:
        if self._writer:
            self._writer.write(event)

    def report(self, *findings: Finding) -> None:
        """Record findings for `verify`. A failure raises and ends the job, so all ranks must report the same ones."""
        if failures := [finding for finding in findings if finding.status == "fail"]:
            raise RuleViolation(*failures)
        for finding in findings:
            self.write(Noted(finding=StoredFinding.of(finding)))
            if finding.status == "warn":
                self.say(f"warning  {finding.rule}: {finding.message}")

    def fail(self, *findings: Finding) -> None:
        """Record why this rank failed. Rank 0 or its node's supervisor appends it. Raises OSError on a full disk."""
        rank = int(os.environ.get("RANK", 0))
        stops = [Stop.of(finding, rank=rank) for finding in findings]
        if self._writer:
            collect(self._writer, stops)
        elif stops:
            hand_over(self.run_dir, f"rank-{rank}", stops)

    def say(self, text: str) -> None:
        if self.is_main:
            print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
