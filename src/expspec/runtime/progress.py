"""The job's progress on standard error: a bar in a terminal, and a line now and then in a log."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from expspec.record.events import Step

LINES = 20
SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    def __init__(self, total: int, done: int, effective: int) -> None:
        self.total, self.effective = total, effective
        self._last_line = time.monotonic()
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        self._bar = Progress(*columns, console=Console(stderr=True)) if sys.stderr.isatty() else None
        if self._bar:
            self._task = self._bar.add_task(f"effective {effective}", total=total, completed=done)
            self._bar.start()

    def show(self, step: Step) -> None:
        self.effective += step.effective
        name, value = ("reward", step.metrics["reward"]) if "reward" in step.metrics else ("loss", step.loss)
        text = f"effective {self.effective}  {name} {value:.3f}"
        due = step.step % max(1, self.total // LINES) == 0 or step.step in (1, self.total)
        if self._bar:
            self._bar.update(self._task, completed=step.step, description=text)
        elif due or time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            cause = f"  ({step.cause})" if step.cause else ""
            print(f"step {step.step}/{self.total}  {text}{cause}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
