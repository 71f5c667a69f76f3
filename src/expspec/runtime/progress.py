"""The job's progress on standard error: a bar in a terminal, and regular lines in a log."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from expspec.core.text import duration
from expspec.record.events import Step

LINES = 20
SECONDS_BETWEEN_LINES = 30


class Pace:
    """The time of a step, measured over whole rollouts, since only a rollout's first step generates.

    The clock starts when the first step ends, which leaves out the warm-up and the evaluation of the starting model.
    """

    def __init__(self, steps_per_rollout: int) -> None:
        self.steps_per_rollout = steps_per_rollout
        self.seconds_per_step: float | None = None
        self._first: tuple[int, float] | None = None

    def see(self, step: int, now: float) -> None:
        first_step, first_time = self._first = self._first or (step, now)
        if step > first_step and (step - first_step) % self.steps_per_rollout == 0:
            self.seconds_per_step = (now - first_time) / (step - first_step)

    def text(self, steps_left: int) -> str:
        if (seconds := self.seconds_per_step) is None:
            return ""
        pace = f"  {seconds:.2g} s/step" if seconds < 10 else f"  {duration(seconds)}/step"
        return f"{pace}  ETA {duration(seconds * steps_left)}" if steps_left > 0 else pace


class ProgressBar:
    def __init__(self, total: int, done: int, effective: int, steps_per_rollout: int = 1) -> None:
        self.total, self.effective = total, effective
        self._pace = Pace(steps_per_rollout)
        self._first_lines = (done + 1, done + 1 + steps_per_rollout)  # the first step, and the first with an ETA
        self._last_line = time.monotonic()
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=Console(stderr=True)) if sys.stderr.isatty() else None
        if self._bar:
            self._task = self._bar.add_task(f"effective {effective}", total=total, completed=done)
            self._bar.start()

    def show(self, step: Step) -> None:
        self.effective += step.effective
        self._pace.see(step.step, now := time.monotonic())
        name, value = ("reward", step.metrics["reward"]) if "reward" in step.metrics else ("loss", step.loss)
        text = f"effective {self.effective}  {name} {value:.3f}{self._pace.text(self.total - step.step)}"
        due = step.step % max(1, self.total // LINES) == 0 or step.step in (*self._first_lines, self.total)
        if self._bar:
            self._bar.update(self._task, completed=step.step, description=text)
        elif due or now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            cause = f"  ({step.cause})" if step.cause else ""
            print(f"step {step.step}/{self.total}  {text}{cause}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
