"""The health rules in a live job: printing and recording each warning once, and deciding to stop on every rank."""

from collections.abc import Iterable
from dataclasses import replace

from accelerate.utils import gather_object

from expspec.core.findings import Finding
from expspec.record.events import EvalLoss, Evaluated, Event, HealthWarning, Step, StoredFinding
from expspec.record.names import RECORD
from expspec.record.reader import Record, read_record
from expspec.record.series import Series
from expspec.runtime.wrapping import listen
from expspec.runtime.writer import RankWriter
from expspec.spec.expect import Expect
from expspec.verify.health.live import HealthMonitor
from expspec.verify.steps.from_record import held_out_loss, recorded_series, series_step


class LiveHealth:
    """Only the rank that writes the record applies the rules, since only it sees the held-out scores."""

    def __init__(self, writer: RankWriter, expect: Expect, resumed_from: int) -> None:
        self._writer, self._can_stop = writer, bool(expect.fail_on)
        self._monitor: HealthMonitor | None = None
        if not writer.is_main:
            return
        record = read_record(writer.run_dir)
        earlier = recorded_series(record, resumed_from) if record else Series(writer.run_dir / RECORD, (), 0, True)
        reported = _reported(record) if record else []
        self._monitor = HealthMonitor(replace(earlier, policy=expect.health_policy), reported, expect.patience)
        listen(writer, "write", lambda _, event: self._on_event(event))

    def see(self, step: Step) -> Finding | None:
        """The failure that stops the run, if `expect.fail_on` names a rule that is now true. All ranks must call it."""
        return self._settle(self._monitor.see(series_step(step)) if self._monitor else [])

    def finish(self) -> Finding | None:
        """Judge the whole run, for a script that no `verify` follows."""
        return self._settle(self._monitor.check() if self._monitor else [])

    def _settle(self, findings: Iterable[Finding]) -> Finding | None:
        failure = None
        for finding in findings:
            if finding.status == "fail":
                failure = failure or finding
            else:
                self._writer.write(HealthWarning(finding=StoredFinding.of(finding)))
                self._writer.say(f"warning  {finding.rule}: {finding.message} {finding.fix}")
        return next(filter(None, gather_object([failure])), None) if self._can_stop else None

    def _on_event(self, event: Event) -> None:
        if self._monitor and isinstance(event, Evaluated | EvalLoss) and (point := held_out_loss(event)):
            self._monitor.see_held_out(point)


def _reported(record: Record) -> list[Finding]:
    """The warnings printed since the run last started from step 0, including those of steps that a resume repeats."""
    findings: list[Finding] = []
    for segment in record.segments:
        if segment.resumed_from == 0:
            findings.clear()
        findings += (event.finding.restored() for event in segment.events(HealthWarning))
    return findings
