"""Starting bundles and `expspec run` as processes, with the real trainer or with a stand-in that only reports."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from expspec import api
from support.cli import Result
from support.project import REWARDS

HOSTILE = "a b'c\"d $(touch PWNED) `touch PWNED` ;e *%j $HOME ü"
EXPSPEC = [sys.executable, "-m", "expspec"]

# Holds the first rank in the step after HOLD_AFTER, until the job is asked to stop. Each step is held once.
_HOLDING = """

def held(completion_ids, trainer_state, **kwargs):
    import os, pathlib, time

    step = str(trainer_state.global_step)
    if os.environ.get("RANK", "0") == "0" and step in os.environ.get("HOLD_AFTER", "").split():
        run = pathlib.Path(__file__).parents[2]
        if not (run / f"held-{step}").exists():
            (run / f"held-{step}").write_text(str(os.getpid()))
            while not (run / "stop-requested").exists():
                time.sleep(0.05)
    return odd(completion_ids)
"""

# In place of the ranks: notes what it was given and, if STAND_IN says so, waits to be stopped or hangs.
# It writes no record.
_TRAINER = """
import json, os, pathlib, sys, time
run, rank = pathlib.Path(sys.argv[-1]), os.environ.get("EXPSPEC_NODE_RANK") or os.environ["SLURM_PROCID"]
note = {"arguments": sys.argv[1:], "environment": dict(os.environ), "pid": os.getpid()}
(run / f".node-{rank}").write_text(json.dumps(note))
(run / f".node-{rank}").rename(run / f"node-{rank}.json")
while os.environ.get("STAND_IN") == "waits" and not (run / "stop-requested").exists():
    time.sleep(0.05)
if os.environ.get("STAND_IN") == "waits":
    (run / "stop-requested").write_text("saved step 0")
while os.environ.get("STAND_IN") == "hangs":
    time.sleep(1)
"""

# In place of vLLM: answers /health on the address that it is given, unless STAND_IN_SERVER says otherwise.
_SERVER = """
import http.server, json, os, sys, time
note = {"arguments": sys.argv[1:], "pid": os.getpid(), "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}
print(json.dumps(note), flush=True)
if os.environ.get("STAND_IN_SERVER") == "crashes":
    sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
while os.environ.get("STAND_IN_SERVER") == "hangs":
    time.sleep(1)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()
option = dict(zip(sys.argv, sys.argv[1:]))
http.server.HTTPServer((option["--host"], int(option["--port"])), Handler).serve_forever()
"""


def held_spec(project, changes=None):
    project.write("rewards.py", REWARDS + _HOLDING)
    return project.spec("grpo", {"grpo.rewards": [{"function": "rewards.py:held"}], **(changes or {})})


def compiled(spec, folder=None, **keywords):
    folder = folder or spec.parent / "bundle"
    report = api.compile(spec, folder, **keywords)
    assert report.verdict == "pass", [finding for finding in report.findings if finding.status == "fail"]
    return folder


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{script}\n")
    path.chmod(0o755)
    return path


def stand_ins(folder):
    """Variables under which a job is real but for its ranks and vLLM."""
    for name in ("vllm", "aiohttp", "requests"):
        (folder / f"{name}-0.dist-info").mkdir(parents=True)
        (folder / f"{name}-0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 0\n")
    (folder / "vllm/entrypoints/cli").mkdir(parents=True)
    (folder / "vllm/__init__.py").touch()
    (folder / "vllm/entrypoints/cli/main.py").write_text(_SERVER)
    (folder / "trainer.py").write_text(_TRAINER)
    python, trainer = shlex.quote(sys.executable), shlex.quote(str(folder / "trainer.py"))
    script = f'[[ $1 != */train.py && ${{3:-}} != accelerate.* ]] || exec {python} {trainer} "$@"\nexec {python} "$@"'
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"EXPSPEC_PYTHON": str(program(folder / "python", script)), "PYTHONPATH": paths}


def gated(folder, variables):
    """Variables under which a step of the job waits, as it starts, while `folder`/NAME.closed exists.

    It first creates NAME.reached. NAME is `prepare`, `node`, `verify`, or the third argument of another call.
    """
    script = f"""name=${{3:-}} && name=${{name##*.}} && [[ $name != expspec ]] || name=${{4:-}}
gate={shlex.quote(str(folder))}/$name
if [[ -e $gate.closed ]]; then touch "$gate.reached"; fi
while [[ -e $gate.closed ]]; do sleep 0.1; done
exec {shlex.quote(variables["EXPSPEC_PYTHON"])} "$@"
"""
    return variables | {"EXPSPEC_PYTHON": str(program(folder / "python", script))}


def noted(run_dir, rank=0):
    """What the stand-in for a node's ranks was started with."""
    return json.loads((run_dir / f"node-{rank}.json").read_text())


def until(condition, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Started:
    """A command in a process group of its own, which is killed when the `with` block ends."""

    def __init__(self, *command, env=None, cwd=None):
        self._out, self._err = (tempfile.TemporaryFile("a+") for _ in range(2))  # noqa: SIM115
        own = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=own | {"EXPSPEC_PYTHON": sys.executable} | {name: str(value) for name, value in (env or {}).items()},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.signal_group(signal.SIGKILL)
        self.process.wait()
        self._out.close()
        self._err.close()

    def signal_group(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def reaches(self, condition):
        """Wait for a file to appear, or for a function to hold, while the command runs."""
        holds = condition.exists if isinstance(condition, Path) else condition
        until(lambda: holds() or self.process.poll() is not None, condition)
        assert holds(), self.result().text

    @property
    def err(self):
        self._err.seek(0)
        return self._err.read()

    def result(self):
        code = self.process.wait(600)
        self._out.seek(0)
        return Result(code, self._out.read(), self.err)


def finished(*command, env=None, cwd=None):
    with Started(*command, env=env, cwd=cwd) as started:
        return started.result()


def isolated():
    """What to put before a command so that it has no network, where this machine allows that."""
    prefix = ["unshare", "--net", "--map-root-user"]
    allowed = shutil.which("unshare") and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    return prefix if allowed else []
