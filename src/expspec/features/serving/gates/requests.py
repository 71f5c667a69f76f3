"""Running the gates against a server that has just been started. Every wait has a timeout."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import httpx

from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.features.serving.commands import HOST
from expspec.features.serving.gates.processes import Program, is_loopback
from expspec.features.serving.gates.replies import fault_of
from expspec.features.serving.results import IN_TIME, LOOPBACK, REPLIES, STARTS, SURVIVES, Outcome
from expspec.spec.serve import Gates

POLL_SECONDS = 0.1
HEALTH_SECONDS = 10
SETTLE_SECONDS = 0.5
"""How long a server must stay up after its last reply."""
OVERTIME_SECONDS = 30
"""A load test that misses its limit gets as long again, and at least this long, to measure the overrun."""
LARGEST_REPLY = 16 << 20


@dataclass
class Trial:
    """One run of the gates. `programs` are the server and any proxy, started at `began`; requests go to the last."""

    programs: Sequence[Program]
    gates: Gates
    request: bytes
    began: float
    log_progress: Callable[[str], None]
    outcomes: list[Outcome] = field(default_factory=list)
    figures: dict[str, float | None] = field(default_factory=dict)
    _bad_replies: list[str] = field(default_factory=list)
    _latencies: list[float] = field(default_factory=list)

    async def run(self) -> None:
        # Neither a proxy named in the environment nor a redirect may take a request anywhere else.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        async with httpx.AsyncClient(trust_env=False, follow_redirects=False, timeout=None, limits=limits) as client:
            if await self._start(client):
                self.log_progress(
                    f"Sending {pluralize(self.gates.requests, 'request')}, {self.gates.concurrency} at a time."
                )
                await self._load(client)
                await self._check_still_healthy(client)

    async def _start(self, client: httpx.AsyncClient) -> bool:
        limit = self.gates.startup_seconds
        asked = f"healthy within {limit:g} s"
        while True:
            for program in self.programs:
                if public := sorted(address for address in program.addresses() if not is_loopback(address)):
                    message = f"The {program.role} listens on {join_words(public, 'and')}, so it was stopped untested."
                    return self._add_outcome(LOOPBACK, False, message, HOST, public[0])
            problem = await self._unhealthy(client, min(HEALTH_SECONDS, self.began + limit - time.monotonic()))
            seconds = time.monotonic() - self.began
            if problem is None and seconds <= limit:
                break
            if exit_reason := self._exit_reason():
                return self._add_outcome(
                    STARTS, False, f"After {seconds:.1f} s of start-up, {exit_reason}.", asked, "ended"
                )
            if seconds > limit:
                message = f"The server was not healthy within {limit:g} s: {problem or 'it answered after the limit'}."
                return self._add_outcome(STARTS, False, message, asked, "not healthy")
            await asyncio.sleep(min(1.0, max(POLL_SECONDS, seconds / 50)))
        self.figures["startup_seconds"] = seconds
        self._add_outcome(STARTS, True, f"The server was healthy after {seconds:.1f} s.", asked, f"{seconds:.1f} s")
        return self._add_outcome(LOOPBACK, True, "It took requests on loopback only.", HOST, HOST)

    async def _load(self, client: httpx.AsyncClient) -> None:
        gates, turns = self.gates, iter(range(self.gates.requests))

        async def worker() -> None:
            for _ in turns:
                if not await self._send_request(client):
                    return

        began = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(gates.seconds + max(gates.seconds, OVERTIME_SECONDS)):
                await asyncio.gather(*(worker() for _ in range(gates.concurrency)))
        seconds, answered = time.monotonic() - began, len(self._latencies)
        self.figures |= {
            "seconds": seconds,
            "answered": answered,
            "median_latency": statistics.median(self._latencies) if answered else None,
            "max_latency": max(self._latencies, default=None),
        }
        load = f"{pluralize(gates.requests, 'request')} at concurrency {gates.concurrency}"
        if answered < gates.requests:
            exited = f", and {reason}" if (reason := self._exit_reason()) else ""
            message = f"Of {load}, {answered:,} were answered in {seconds:.2f} s{exited}."
        else:
            message = f"{load} took {seconds:.2f} s, and the limit is {gates.seconds:g} s."
        in_time = answered == gates.requests and seconds <= gates.seconds
        self._add_outcome(
            IN_TIME, in_time, message, f"{load} in {gates.seconds:g} s", f"{answered:,} in {seconds:.2f} s"
        )
        self._check_replies(answered)

    def _check_replies(self, answered: int) -> None:
        valid, wanted = answered - len(self._bad_replies), "JSON" if self.gates.reply == "json" else "not empty"
        if self._bad_replies:
            message = f"{len(self._bad_replies):,} of {pluralize(answered, 'reply', 'replies')} failed. "
            message += f"The first {self._bad_replies[0]}."
        else:
            message = f"Each of the {answered:,} replies parses and is {wanted}." if answered else "No reply came."
        passed = answered > 0 and not self._bad_replies
        self._add_outcome(REPLIES, passed, message, f"each parses, {wanted}", f"{valid:,} of {answered:,}")

    async def _send_request(self, client: httpx.AsyncClient) -> bool:
        """Send one request, and return whether it was answered.

        Nothing is sent once a program has exited, since another process may now have its port.
        """
        if self._exit_reason():
            return False
        url, headers = f"{self.programs[-1].url}/v1/chat/completions", {"content-type": "application/json"}
        began, body = time.monotonic(), bytearray()
        try:
            async with client.stream("POST", url, content=self.request, headers=headers) as reply:
                async for chunk in reply.aiter_bytes():
                    body += chunk
                    if len(body) > LARGEST_REPLY:
                        break
        except httpx.HTTPError:
            await asyncio.sleep(POLL_SECONDS)  # a dying process closes its sockets a moment before it ends
            return False
        self._latencies.append(time.monotonic() - began)
        if fault := fault_of(reply.status_code, bytes(body), self.gates):
            self._bad_replies.append(fault)
        return True

    async def _check_still_healthy(self, client: httpx.AsyncClient) -> None:
        await asyncio.sleep(SETTLE_SECONDS)
        problem = await self._unhealthy(client, HEALTH_SECONDS)
        message = f"After the requests, {problem or 'the server was still healthy'}."
        self._add_outcome(
            SURVIVES, problem is None, message, "healthy afterwards", "not healthy" if problem else "healthy"
        )

    async def _unhealthy(self, client: httpx.AsyncClient, seconds: float) -> str | None:
        """Why a program is unhealthy, or None. A port is queried only while one of our own processes listens on it."""
        if exit_reason := self._exit_reason():
            return exit_reason
        for program in self.programs:
            addresses = program.addresses()
            if not any(address.endswith(HOST) for address in addresses) or not all(map(is_loopback, addresses)):
                return f"the {program.role} did not listen on {HOST}:{program.port} alone"
            try:
                async with asyncio.timeout(max(seconds, POLL_SECONDS)), client.stream("GET", program.health) as reply:
                    status = reply.status_code
            except (httpx.HTTPError, TimeoutError):
                return f"the {program.role} did not answer its health check"
            if status != 200:
                return f"the {program.role} answered its health check with status {status}"
        return None

    def _exit_reason(self) -> str | None:
        return next(filter(None, (program.exit_reason() for program in self.programs)), None)

    def _add_outcome(self, rule: Rule, passed: bool, message: str, asked: str, observed: str) -> bool:
        self.outcomes.append(Outcome(rule.id, passed, message, asked, observed))
        return passed
