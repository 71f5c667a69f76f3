"""Applying the health rules while a run trains."""

from collections.abc import Iterable
from dataclasses import replace

from expspec.core.findings import Finding
from expspec.record.series import HeldOutLoss, Series, SeriesStep
from expspec.verify.health import check_health
from expspec.verify.health.curves import MIN_STEPS
from expspec.verify.health.policy import judged

# The rules read the whole run, so they are applied once in each fiftieth of it. Their cost per step then stays the same
# however long the run is, and a warning is at most 2% of the run late.
_CHECKS_PER_RUN = 50


class HealthMonitor:
    """Collects a run's steps, and returns each warning once, when it becomes true.

    `earlier` is the run up to the checkpoint that it resumes from, and `reported` what earlier launches warned of.
    A reward that is slow to start looks dead at first, so nothing is judged before `patience` steps, or 20 at most.
    """

    def __init__(self, earlier: Series, reported: Iterable[Finding] = (), patience: int = MIN_STEPS) -> None:
        self._earlier = earlier
        self._steps = list(earlier.steps)
        self._held_out = list(earlier.held_out)
        self._reported = {(finding.rule, finding.reward) for finding in reported}
        self._next_check = min(patience, MIN_STEPS)

    def see(self, step: SeriesStep) -> list[Finding]:
        self._steps.append(step)
        return self.check() if len(self._steps) >= self._next_check else []

    def see_held_out(self, point: HeldOutLoss) -> None:
        """Add an evaluation, which is judged with the next step."""
        self._held_out = [*(earlier for earlier in self._held_out if earlier.step < point.step), point]
        self._next_check = min(self._next_check, max(MIN_STEPS, len(self._steps)))

    def check(self) -> list[Finding]:
        """The warnings that are new, and the failures."""
        count = len(self._steps)
        self._next_check = count + 1 + count // _CHECKS_PER_RUN
        series = replace(self._earlier, steps=tuple(self._steps), steps_taken=count, held_out=tuple(self._held_out))
        new = []
        for finding in (judged(finding, series.policy) for finding in check_health(series)):
            subject = finding.rule, finding.reward
            if finding.status == "fail" or (finding.status == "warn" and subject not in self._reported):
                self._reported.add(subject)
                new.append(finding)
        return new
