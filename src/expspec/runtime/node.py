"""The supervisor of one node: rendezvous with the other nodes, start the vLLM server, and run the ranks. No torch.

    python -m expspec.runtime.node RUN_DIR COMMAND...

In COMMAND, NODE_RANK is replaced by this node's rank. Every process that it starts ends with it.
"""

import contextlib
import os
import select
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from expspec.bundle.resume import LIFELINE, launching
from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.shared_folders import refresh
from expspec.core.text import display_path, pluralize
from expspec.plan.allocation import allocation
from expspec.plan.expectations import JOB_RUNS
from expspec.plan.plan import read_plan
from expspec.plan.vllm import SERVER_RUNS, SERVER_URL, server_devices, server_has_own_node
from expspec.record.events import Pause, Stop
from expspec.record.handover import collect, hand_over, has_failed
from expspec.record.names import BUNDLE, STOP_REQUEST
from expspec.record.reader import Record, read_record
from expspec.record.writer import RecordWriter, line_of
from expspec.runtime import node_files, rendezvous
from expspec.runtime.prepare import say
from expspec.runtime.processes import STOP_SIGNALS, Child
from expspec.runtime.server import Server, split_devices
from expspec.runtime.stalls import DUMPS_VARIABLE, StallWatch
from expspec.spec.model import Spec

LOOPBACK = "127.0.0.1"
TICK_SECONDS = 0.1
RENDEZVOUS_SECONDS = 2 * 3600
LAST_WORDS_SECONDS = 30


class _Leave(Exception):
    """The node has nothing more to do, and nothing to record."""

    def __init__(self, code: int) -> None:
        self.code = code


class Node:
    ranks_class: type[Child] = Child

    def __init__(self, run_dir: Path, rank: int) -> None:
        self.run_dir, self.rank = run_dir, rank
        self.links: dict[int, rendezvous.Link] = {}
        self.server: Server | None = None
        self._begun = False
        self._stopping = self._quitting = False
        self._parent, self._since = os.getppid(), time.monotonic()
        self._lifeline = [int(os.environ.pop(LIFELINE))] if LIFELINE in os.environ else []
        self._cleanup = contextlib.ExitStack()
        self._failures: list[Stop] = []
        for number in (*STOP_SIGNALS, signal.SIGQUIT):
            signal.signal(number, self._on_signal)

    def run(self, command: list[str]) -> int:
        with self._cleanup:
            try:
                code = self._work(command)
            except _Leave as leave:
                return leave.code
            except ExpspecError as error:
                code = 1
                self._report(error)
        if code and self.rank and self.links:  # srun kills node 0 when this node exits, and it has yet to record why
            self.links[0].leave(2 * LAST_WORDS_SECONDS)
        return code

    def _work(self, command: list[str]) -> int:
        if self.rank:
            print(f"Node {self.rank} is waiting for node 0 at {os.environ['EXPSPEC_MAIN_HOST']}.", file=sys.stderr)
            self.links = {0: rendezvous.join(self.rank, self._await_first)}
            self._begun = True
            node_files.await_same(self.run_dir, self.rank, (self.links[0].said or {}).get("files"), self._tick)
        spec = read_plan(self.run_dir / BUNDLE).spec
        if self.rank == 0:
            try:
                self._cleanup.enter_context(launching(self.run_dir))
            except ExpspecError as error:  # the record belongs to another launch
                say(*error.findings)
                return 2
            self._cleanup.callback(self._record_failures)
            self._begun = True
            if (nodes := allocation(spec).nodes) > 1:
                print(f"Waiting for {pluralize(nodes - 1, 'more node')}.", file=sys.stderr)
                self.links = rendezvous.gather(nodes, self._await_others, files=node_files.fingerprint(self.run_dir))
        environment = self._sampler(spec) if spec.target.vllm else {}
        code = 0
        if self.rank < spec.target.nodes:
            words = [str(self.rank) if word == "NODE_RANK" else word for word in command]
            code = self._train(words, environment, spec.expect.max_step_seconds)
        if self.rank == 0 and code == 0 and spec.trl.get("push_to_hub") and self._read().finished:
            self._push()
        while self.rank and code == 0 and self._all_linked():
            self._tick()
        return code

    def _sampler(self, spec: Spec) -> dict[str, str]:
        """Start the vLLM server or wait for it, depending on this node's role. Returns variables for its trainers."""
        apart, last = server_has_own_node(spec), spec.target.nodes
        link = self.links.get(0 if self.rank else last if apart else 1)
        # By default vLLM finds its address through a route to the internet, which a compute node may not have.
        address = link.own_address if link and (apart or not server_devices(spec)) else LOOPBACK
        environment = {"VLLM_HOST_IP": os.environ.get("VLLM_HOST_IP", address)}
        if not server_devices(spec):
            return environment
        if self.rank == (last if apart else 0):
            self.server = Server(spec, self.run_dir, self._read().inputs.paths["model"], address)
            self._cleanup.callback(self.server.stop)
            print(f"Starting vLLM at {self.server.url}; its log is {display_path(self.server.log)}.", file=sys.stderr)
            while not self.server.is_ready():
                self._await_server()
            if apart and link:
                link.say(url=self.server.url)
            environment[SERVER_URL] = self.server.url
        elif self.rank == 0 and link:
            while "url" not in (link.said or {}):
                self._await_server()
            environment[SERVER_URL] = (link.said or {})["url"]
        if not apart:
            environment["CUDA_VISIBLE_DEVICES"] = split_devices(spec)[0]
        if self.rank == 0:
            for other in self.links.values():
                other.say(ready=True)
        while 0 < self.rank < last and "ready" not in (
            self.links[0].said or {}
        ):  # torch's own timeout is too short for this
            self._await_server()
        return environment

    def _push(self) -> None:
        """Run `expspec push`, which verifies the run first. The final verdict reports the upload."""
        with open(os.devnull, "wb") as nowhere:
            command = [sys.executable, "-P", "-m", "expspec", "push", str(self.run_dir)]
            print("Verifying the run, to upload its model.", file=sys.stderr)
            upload = Child(command, {}, nowhere)
        self._cleanup.callback(upload.end)
        while upload.code is None:
            self._tick()

    def _train(self, command: list[str], environment: dict[str, str], step_limit: float | None) -> int:
        dumps = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="expspec-stacks-"))
        stalls = StallWatch(self.run_dir, Path(dumps), step_limit, is_scheduled="SLURM_JOB_ID" in os.environ)
        ranks = self.ranks_class(command, environment | {DUMPS_VARIABLE: dumps}, block_signals=True)
        self._cleanup.callback(ranks.end)
        while ranks.code is None:
            self._tick()
            stalls.look()
            if not self._all_linked():  # the ranks here are about to fail too, or would hang in a collective
                ranks.wait(LAST_WORDS_SECONDS)
                break
        return 0 if ranks.code == 0 else 1

    def _tick(self) -> None:
        """Wait briefly. The job ends immediately if the script or the `expspec run` that started it has ended."""
        if select.select(self._lifeline, [], [], TICK_SECONDS)[0] or self._quitting or os.getppid() != self._parent:
            raise _Leave(1)
        if self._stopping and self._begun:
            (self.run_dir / STOP_REQUEST).touch()
        if self.server:
            self.server.require_alive()

    def _await_first(self) -> None:
        self._tick()
        if self._stopping:
            raise _Leave(3)
        refresh(self.run_dir)
        if (record := read_record(self.run_dir)) and record.finished:
            digest = (record.segments[-1].start.plan or {}).get("digest")
            if os.environ.get("EXPSPEC_DIGEST", digest) == digest:  # otherwise node 0 is about to extend the run
                raise _Leave(0)
        self._require_time()
        time.sleep(5 * TICK_SECONDS)

    def _await_others(self) -> None:
        self._tick()
        self._pause_if_asked()
        self._require_time()

    def _await_server(self) -> None:
        self._tick()
        self._pause_if_asked()
        if self._all_linked():
            return
        if self.rank or has_failed(self.run_dir):
            raise _Leave(0 if self.rank else 1)
        raise RuleViolation(SERVER_RUNS.fail("A node was lost while the vLLM server was starting."))

    def _pause_if_asked(self) -> None:
        """Pause if asked to. Before the ranks have started, there is nothing to save."""
        if self.rank == 0 and (self.run_dir / STOP_REQUEST).exists():
            step = self._read().segments[-1].start.resume_from
            with contextlib.suppress(OSError), contextlib.closing(RecordWriter(self.run_dir)) as writer:
                writer.write(Pause(step=step))
                # A Slurm job requeues itself only if the file is not empty.
                (self.run_dir / STOP_REQUEST).write_text(f"stopped before step {step + 1}\n")
            raise _Leave(3)  # srun then ends the nodes that are still waiting

    def _require_time(self) -> None:
        if time.monotonic() - self._since > RENDEZVOUS_SECONDS:
            fix = "Check that every node started, and reaches EXPSPEC_MAIN_HOST on EXPSPEC_MAIN_PORT and the next port."
            raise RuleViolation(
                JOB_RUNS.fail(
                    f"The rendezvous of the nodes timed out after {RENDEZVOUS_SECONDS // 3600} hours.", fix=fix
                )
            )

    def _all_linked(self) -> bool:
        return all(link.is_open() for link in self.links.values())

    def _read(self) -> Record:
        record = read_record(self.run_dir)
        assert record is not None, "the run is prepared"
        return record

    def _report(self, error: ExpspecError) -> None:
        """Pass on this node's failure. It is not appended to the record here, since rank 0 may still be writing."""
        if self.rank or not self._begun:  # node 0's log ends with the verdict, which gives the cause
            say(*error.findings)
        if not self._begun:
            return
        self._failures.append(stop := Stop.of(error.findings[0]))
        with contextlib.suppress(OSError):  # the file also tells the ranks why their peers are gone
            hand_over(self.run_dir, f"node-{self.rank}", [stop])
        if self.rank:
            self.links[0].say(stop=line_of(stop).decode())

    def _record_failures(self) -> None:
        """On node 0, once its ranks have ended: append what the ranks and the nodes have handed over."""
        for link in self.links.values():
            link.is_open()
            with contextlib.suppress(KeyError, ValueError):
                self._failures.append(Stop.model_validate_json((link.said or {})["stop"]))
        with contextlib.suppress(OSError), contextlib.closing(RecordWriter(self.run_dir)) as writer:
            deadline = time.monotonic() + LAST_WORDS_SECONDS
            while not writer.claim() and time.monotonic() < deadline:  # a killed rank 0 takes a moment to let go
                time.sleep(TICK_SECONDS)
            collect(writer, self._failures)

    def _on_signal(self, number: int, _: Any) -> None:
        self._stopping = True
        self._quitting |= number == signal.SIGQUIT


def main(arguments: list[str]) -> int:
    rank = int(os.environ.get("EXPSPEC_NODE_RANK") or os.environ.get("SLURM_PROCID") or 0)
    return Node(Path(arguments[0]).resolve(), rank).run(arguments[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
