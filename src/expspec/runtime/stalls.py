"""Noticing a step that hangs, and finding out where each rank is.

The ranks only register a signal that makes them dump their stacks, which works even while they hold the GIL. The
node's supervisor watches the record and sends that signal.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.text import display_path, duration
from expspec.plan.expectations import STEP_ENDS
from expspec.record.names import RECORD, STACKS, STOP_REQUEST
from expspec.record.reader import read_record
from expspec.record.stacks import whereabouts

DUMP_SIGNAL = signal.SIGUSR2
DUMPS_VARIABLE = "EXPSPEC_DUMPS"
SLOWER_THAN_USUAL = 10
NOTICE_SECONDS = 120
SETUP_SECONDS = 1800
"""Loading a large model and tokenizing its data write nothing to the record."""
NOTICE_AFTER_STOP_SECONDS = 10
GIVE_UP_AFTER_STOP_SECONDS = 60


def dump_stacks_on_request() -> None:
    """Make this rank dump its stack on a signal. The dump file's name gives the supervisor the rank and pid."""
    if folder := os.environ.pop(DUMPS_VARIABLE, None):
        path = Path(folder, f"{os.environ.get('RANK', 0)}-{os.getpid()}")
        faulthandler.register(
            DUMP_SIGNAL, os.open(path.with_name(f".{path.name}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        )
        path.with_name(f".{path.name}").rename(path)


class StallWatch:
    """Watches for progress, which is any new line in the record. `limit` is `expect.max_step_seconds`."""

    def __init__(self, run_dir: Path, dumps: Path, limit: float | None, is_scheduled: bool = False) -> None:
        self.run_dir, self.dumps, self.limit = run_dir, dumps, limit
        # A time limit asks a healthy job to stop too, perhaps in a first step whose usual length is not yet known.
        self._patience = SETUP_SECONDS if is_scheduled else 0
        self._size, self._progressed, self._next_look = 0, time.monotonic(), 0.0
        self._has_begun, self._is_stepping, self._longest = False, False, 0.0
        self._told_after = 0.0
        self._stop_asked: float | None = None
        self._told_after_stop = False

    def look(self) -> None:
        """Check for a stall. Raises RuleViolation if the job should be ended."""
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + 0.5
        self._read_progress(now)
        if self._stop_asked is None and (self.run_dir / STOP_REQUEST).exists():
            self._stop_asked = now
            print("Asked to stop. The job will save a checkpoint when the current step ends.", file=sys.stderr)
        waited, usual = now - self._progressed, SLOWER_THAN_USUAL * self._longest
        since_stop = 0 if self._stop_asked is None else min(waited, now - self._stop_asked)
        if self.limit and self._is_stepping and waited > self.limit:
            raise RuleViolation(
                STEP_ENDS.fail(self._describe(waited)[0], field="expect.max_step_seconds", fix=self._fix())
            )
        if since_stop > GIVE_UP_AFTER_STOP_SECONDS and waited > max(usual, self._patience) and self._is_stepping:
            message, in_user_code = self._describe(waited)
            if in_user_code:  # anywhere else, it may be writing the checkpoint
                raise RuleViolation(
                    STEP_ENDS.fail(f"{message} The job was asked to stop, and could not save.", fix=self._fix())
                )
            self._stop_asked = now
        is_overdue = waited > max(NOTICE_SECONDS if self._has_begun else SETUP_SECONDS, usual, 2 * self._told_after)
        if is_overdue or (since_stop > NOTICE_AFTER_STOP_SECONDS and not self._told_after_stop):
            self._told_after, self._told_after_stop = waited, self._stop_asked is not None
            print(
                self._describe(waited)[0],
                f"Each rank's stack is in {display_path(self.run_dir / STACKS)}.",
                file=sys.stderr,
            )

    def _read_progress(self, now: float) -> None:
        with contextlib.suppress(OSError), (self.run_dir / RECORD).open("rb") as file:
            is_first = self._size == 0
            file.seek(0 if is_first else self._size)
            if not (new := file.read()):
                return
            self._size, new = file.tell(), new.rpartition(b'{"event":"start"')[2]
            if self._has_begun:
                self._longest = max(self._longest, now - self._progressed)
            self._has_begun |= b'{"event":"begin"' in new
            self._is_stepping = self._has_begun and b'{"event":"export"' not in new
            self._progressed, self._told_after = now, 0.0

    def _describe(self, waited: float) -> tuple[str, bool]:
        """A message about the stall, and whether a rank is inside the user's code."""
        record = read_record(self.run_dir)
        assert record is not None, "the run is prepared"
        segment, code = record.segments[-1], record.inputs.code
        done = segment.steps[-1].step if segment.steps else segment.start.resume_from
        place, in_user_code = self._collect(code)
        what = (
            f"after step {done:,}" if done else "before the first step ended" if self._has_begun else "while starting"
        )
        return " ".join(
            filter(None, [f"The job has made no progress for {duration(waited)} {what}.", place])
        ), in_user_code

    def _collect(self, code: Collection[str]) -> tuple[str, bool]:
        files = [file for file in self.dumps.iterdir() if not file.name.startswith(".")]
        for file in files:
            file.write_bytes(b"")
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(file.name.partition("-")[2]), DUMP_SIGNAL)
        time.sleep(0.5)
        with contextlib.suppress(OSError):
            (self.run_dir / STACKS).mkdir(exist_ok=True)
            for file in files:
                (self.run_dir / STACKS / f"rank-{file.name.partition('-')[0]}.txt").write_bytes(file.read_bytes())
        return whereabouts(self.run_dir, code)

    def _fix(self) -> str:
        return f"Each rank's stack is in {display_path(self.run_dir / STACKS)}. {STEP_ENDS.fix}"
