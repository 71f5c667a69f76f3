"""Starting a server or proxy for the gates, finding its listening addresses, and stopping only its processes."""

import contextlib
import ipaddress
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from expspec.core.errors import ExpspecError
from expspec.features.serving.commands import HOST

GRACE_SECONDS = 10

# The watcher's stdin closes even if this process gets SIGKILL. It then kills the server, to free the GPU.
_WATCHER = 'read -r _; kill -s KILL -- "-$0" 2>/dev/null'


class Program:
    """A command in its own process group, which should listen on `port`. `health` is its health check's path."""

    def __init__(self, role: str, port: int, health: str) -> None:
        self.role, self.port, self.url = role, port, f"http://{HOST}:{port}"
        self.health = self.url + health

    def start(self, words: Sequence[str], folder: Path, environment: Mapping[str, str], log: IO[bytes]) -> None:
        self._process = subprocess.Popen(
            words, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        self._leader = psutil.Process(self._process.pid)
        self._seen = {self._leader}
        watcher = ["sh", "-c", _WATCHER, str(self._process.pid)]
        self._watcher = subprocess.Popen(watcher, stdin=subprocess.PIPE, start_new_session=True)

    def exit_reason(self) -> str | None:
        """How it exited, or None while it runs. It is not reaped, so that its PID cannot be reused."""
        status = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if status is None:
            return None
        if status.si_code == os.CLD_EXITED:
            return f"the {self.role} exited with code {status.si_status}"
        return f"the {self.role} was ended by signal {status.si_status}"

    def addresses(self) -> set[str]:
        """The addresses at which it, or a process that it started, listens on its port."""
        found = set()
        for process in self._process_tree():
            with contextlib.suppress(psutil.Error):
                listening = (c.laddr for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
                found |= {address.ip for address in listening if address.port == self.port}
        return found

    def stop(self) -> None:
        """Send the group SIGTERM, then kill what remains of it and of its known descendants."""
        processes = self._process_tree()
        try:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
        finally:
            self._watcher.communicate()
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()  # psutil first checks that the PID was not reused
            self._process.wait()

    def _process_tree(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            self._seen.update(self._leader.children(recursive=True))
        return [process for process in self._seen if process.is_running()]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def free_ports(wanted: Sequence[int | None]) -> list[int]:
    """Check that each given port is free, and pick a free one for each None."""
    ports = []
    with contextlib.ExitStack() as held:
        for port in wanted:
            probe = held.enter_context(socket.socket())
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # the last check's closed connections linger
            try:
                probe.bind((HOST, port or 0))
            except OSError as error:
                fix = (
                    "Stop the process that uses it, or choose another port. The gates test only a server that they "
                    "start."
                )
                raise ExpspecError(f"Port {port} cannot be used: {error.strerror}.", fix=fix) from None
            ports.append(probe.getsockname()[1])
    return ports
