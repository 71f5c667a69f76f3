"""Child processes that are not interrupted by a signal to the job, and never outlive it."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
SUPERVISOR = "EXPSPEC_SUPERVISOR"

# Waits for its input to close, which happens however this process ends, and then kills a process group.
_GUARD = "trap '' TERM INT HUP; read -r _; kill -s KILL -- \"-$1\" 2>/dev/null"


class Child:
    """A command in its own session.

    With `block_signals` it starts with the stop signals blocked, since a scheduler sends them to every process.
    torchrun keeps them blocked, because it would kill its workers in the middle of a save. Each worker unblocks them
    once it can save.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: IO[bytes] | None = None,
        block_signals: bool = False,
    ) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if block_signals else ())
        try:
            self.process = self.start(command, {**os.environ, **environment, SUPERVISOR: str(os.getpid())}, log)
            guard = ["sh", "-c", _GUARD, "guard", str(self.process.pid)]
            self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], log: IO[bytes] | None
    ) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )

    @property
    def code(self) -> int | None:
        return self.process.poll()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def end(self, grace: float = 0) -> None:
        """Send SIGTERM and wait `grace` seconds, if any, then kill the whole process group."""
        if grace:
            self.process.terminate()
            self.wait(grace)
        self._guard.communicate()
        self.process.kill()
        self.process.wait()


def free_port(host: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])
