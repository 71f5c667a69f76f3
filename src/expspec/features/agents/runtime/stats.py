"""Recording each rollout's episodes, and stopping a run whose environment only raises errors."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from expspec.core.findings import Finding
from expspec.core.jsonio import to_jsonable
from expspec.core.text import pluralize
from expspec.features.agents.rules import ENVIRONMENT_WORKS, FIELD, TOOL_FIX, TOOLS
from expspec.features.agents.runtime.outcome import Outcome
from expspec.record.events import Episodes, Step
from expspec.runtime.compat.trainer import add_metric
from expspec.runtime.compat.types import Trainer
from expspec.runtime.job import Job

MAX_PRINTED_ERRORS = 5


class EpisodeStats:
    """Writes one event per rollout, with its `attempts` (episodes or tool calls) and its `errors` by message."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job, self.trainer = job, trainer
        self.dead_since: int | None = None
        self.error = ""
        self._printed: set[str] = set()
        for event in job.record.events(Episodes):
            if event.step <= job.resume_from:
                self._see(event.step, event.attempts, Counter(event.errors))

    def episodes(self, outcomes: Sequence[Outcome]) -> None:
        self._write([outcome.error for outcome in outcomes], episodes=[outcome.to_json() for outcome in outcomes])
        if played := [outcome for outcome in outcomes if not outcome.error]:
            self._measure(success=fmean(o.success for o in played), turns=fmean(o.turns for o in played))

    def calls(self, errors: Sequence[str | None]) -> None:
        self._write(errors)

    def stop_if_dead(self, step: Step) -> Finding | None:
        steps = 0 if self.dead_since is None else step.step - self.dead_since + 1
        if steps < self.job.spec.expect.patience:
            return None
        message = f"gave nothing but errors for {pluralize(steps, 'step')} in a row: {self.error}."
        if self.job.spec.grpo and self.job.spec.grpo.tools:
            return ENVIRONMENT_WORKS.fail(f"The tools {message}", fix=TOOL_FIX, field=TOOLS)
        return ENVIRONMENT_WORKS.fail(f"The environment {message}", field=FIELD)

    def _write(self, attempts: Sequence[str | None], **more: Any) -> None:
        step, errors = self.trainer.state.global_step + 1, Counter(filter(None, attempts))
        self.job.writer.write(Episodes(step=step, attempts=len(attempts), errors=errors, **to_jsonable(more)))
        for error in errors:
            if error not in self._printed and len(self._printed) < MAX_PRINTED_ERRORS:
                self._printed.add(error)
                self.job.writer.say(f"warning  {ENVIRONMENT_WORKS.id}: at step {step}, {error}")
        self._measure(environment_errors=errors.total())
        self._see(step, len(attempts), errors)

    def _see(self, step: int, attempts: int, errors: Counter[str]) -> None:
        """Track how long every attempt has failed. A rollout without tool calls does not count either way."""
        if errors.total() < attempts:
            self.dead_since = None
        elif errors:
            self.dead_since, self.error = self.dead_since or step, errors.most_common(1)[0][0]

    def _measure(self, **values: float) -> None:
        for name, value in values.items():
            add_metric(self.trainer, name, value)
