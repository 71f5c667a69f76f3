"""The rendezvous of a job's nodes. Each keeps a connection to node 0, and so notices at once if the other end is gone.

Node 0 listens on the port after torch's, and only once the run is prepared. So a connection tells the other nodes that
they may start. A file could not do that, since a killed launch may have left one.
"""

import contextlib
import json
import os
import select
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from expspec.core.errors import ExpspecError

Patience = Callable[[], None]
"""Called between attempts. It raises to give up."""


@dataclass
class Link:
    """A connection between node 0 and another node. `said` has the values of all messages received."""

    connection: socket.socket
    said: dict[str, Any] | None = None
    _partial: bytes = b""

    @property
    def own_address(self) -> str:
        return str(self.connection.getsockname()[0]).removeprefix("::ffff:")

    def say(self, **values: Any) -> None:
        with contextlib.suppress(OSError):
            self.connection.sendall(json.dumps(values).encode() + b"\n")

    def leave(self, seconds: float) -> None:
        """Tell the other end that this one is done, and wait for it to end too."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)
        while self.is_open() and time.monotonic() < deadline:
            select.select([self.connection], [], [], 1)

    def is_open(self) -> bool:
        """Whether the connection is alive.

        It also reads new messages, and rejects a peer that sends anything but JSON.
        """
        try:
            while select.select([self.connection], [], [], 0)[0]:
                if not (received := self.connection.recv(4096)):
                    return False
                *lines, self._partial = (self._partial + received)[-65536:].split(b"\n")
                for line in lines:
                    self.said = (self.said or {}) | dict(json.loads(line))
        except (OSError, ValueError, TypeError):
            return False
        return True


def gather(nodes: int, patience: Patience, **greeting: Any) -> dict[int, Link]:
    """On node 0: wait for the other nodes, greet them, and return a link to each, by rank."""
    links: dict[int, Link] = {}
    strangers: list[Link] = []
    both = socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            ("", _port()), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both, backlog=nodes
        )
    except OSError as error:
        message = f"Cannot bind rendezvous port {_port()}: {os.strerror(error.errno or 0)}."
        raise ExpspecError(message, fix="Set EXPSPEC_MAIN_PORT to the first of two free ports.") from None
    with listener:
        while len(links) < nodes - 1:
            patience()
            while select.select([listener], [], [], 0)[0]:
                strangers.append(Link(listener.accept()[0]))
            strangers = [link for link in strangers if link.is_open()]
            links = {
                link.said["rank"]: link for link in strangers if link.said and link.said.get("rank") in range(1, nodes)
            }
    for link in links.values():
        link.say(begin=True, **greeting)
    return links


def join(rank: int, patience: Patience) -> Link:
    """On any other node: connect to node 0, and return the link once all nodes have joined."""
    while True:
        with contextlib.suppress(OSError):
            link = Link(socket.create_connection((os.environ["EXPSPEC_MAIN_HOST"], _port()), timeout=5))
            link.say(rank=rank)
            while link.is_open() and link.said is None:
                patience()
            if link.said is not None:
                return link
        patience()


def _port() -> int:
    return int(os.environ["EXPSPEC_MAIN_PORT"]) + 1
