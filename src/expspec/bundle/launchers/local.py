"""`launcher: local`: launch.sh runs on this machine, or the user starts it on each node."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from expspec.bundle.launchers.base import Job, JobExit, Launcher
from expspec.bundle.launchers.scripts import render_script
from expspec.bundle.launchers.signals import handling
from expspec.bundle.resume import LIFELINE
from expspec.core.errors import ExpspecError
from expspec.plan.allocation import allocation, has_own_python
from expspec.plan.plan import Plan
from expspec.record.names import BUNDLE
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec


class LocalLauncher(Launcher):
    def files(self, plan: Plan, common: Mapping[str, bytes], inputs: Inputs, folder: Path) -> dict[str, bytes]:
        return {"launch.sh": render_script("launch.sh", plan, how_to_start=self.how_to_start(plan.spec))}

    def how_to_start(self, spec: Spec) -> str | None:
        if (nodes := allocation(spec).nodes) == 1:
            return None
        return (
            f"Run launch.sh on each of {nodes} nodes, with a shared run folder, EXPSPEC_NODE_RANK from 0 to "
            f"{nodes - 1}, and the address of node 0 in EXPSPEC_MAIN_HOST. Or set `target.launcher`."
        )

    def submit(self, spec: Spec, run_dir: Path, resume: bool, variables: Mapping[str, str]) -> Job:
        return LocalJob(spec, run_dir, resume, variables, dies_with_parent=True)


class LocalJob:
    """launch.sh as a child process. With `dies_with_parent`, a pipe tells it when this process is killed."""

    id: str | None = None
    name = "launch.sh"
    is_detached = False

    def __init__(
        self, spec: Spec, run_dir: Path, resume: bool, variables: Mapping[str, str], *, dies_with_parent: bool
    ) -> None:
        self._command = ["bash", str(run_dir / BUNDLE / "launch.sh"), str(run_dir), *(["--resume"] if resume else [])]
        self._environment = {**os.environ, **variables, "EXPSPEC_VERIFY": "0"}
        if not has_own_python(spec):
            self._environment["EXPSPEC_PYTHON"] = sys.executable
        self._dies_with_parent = dies_with_parent

    def follow(self) -> JobExit:
        """Run the script. SIGTERM is forwarded to it, and Ctrl-C reaches it from the terminal."""
        signals: list[int] = []

        def on_signal(number: int, _: object) -> None:
            signals.append(number)
            if number == signal.SIGTERM:
                process.terminate()

        reader, writer = os.pipe()
        environment = self._environment | ({LIFELINE: str(reader)} if self._dies_with_parent else {})
        try:
            with (
                subprocess.Popen(
                    self._command, env=environment, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[reader]
                ) as process,
                handling(signal.SIGTERM, on_signal),
                handling(signal.SIGINT, on_signal),
            ):
                status = process.wait()
        finally:
            os.close(reader)
            os.close(writer)
        if status in (3, -signal.SIGTERM, -signal.SIGINT):
            return JobExit(startup_error=None, was_interrupted=bool(signals))
        error = ExpspecError("The job did not start. It printed the reason on standard error.")
        return JobExit(error, was_interrupted=bool(signals))
