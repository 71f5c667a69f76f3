"""Real training runs without the seconds that importing the stack takes: each rank is forked from a warm server.

A run goes through the same bundle, `prepare` and `training.main` as under launch.sh.
"""

import functools
import multiprocessing
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from expspec import api
from expspec.plan.batch import ranks
from expspec.record.names import BUNDLE
from expspec.runtime import prepare
from support.cli import expspec
from support.record import read_record

# torch's usual way to look for a GPU starts CUDA, which a forked process then cannot use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["support.warm"])


@dataclass
class Run:
    spec: Path
    folder: Path
    codes: list[int]
    log: str

    @property
    def record(self):
        return read_record(self.folder)

    def verify(self, spec=None, *flags):
        return expspec("verify", spec or self.spec, self.folder, "--json", *flags)

    def verified(self):
        """The JSON verdict of a run that must pass."""
        result = self.verify()
        assert result.code == 0, (result.findings("fail") + result.findings("unverified"), self.log)
        return result


def train(spec, folder=None, *, resume=False, before="", env=None):
    """Compile and run a spec. `before` is Python source that each rank runs first, to plant a fault."""
    folder = Path(folder or spec.parent / f"{spec.stem}-run")
    report = api.compile(spec, folder / BUNDLE)
    assert report.verdict == "pass", [finding for finding in report.findings if finding.status == "fail"]
    if status := prepare.main([str(folder / BUNDLE), str(folder), *(["--resume"] if resume else [])]):
        return Run(spec, folder, [status], "")
    log = folder.with_name(f"{folder.name}.log")
    source = f"{before}\nfrom expspec.runtime.training import main\nraise SystemExit(main(Path({str(folder)!r})))"
    codes = in_ranks(source, log, ranks(api.load(spec).spec), env)
    return Run(spec, folder, codes, log.read_text())


def in_ranks(source, log, count=1, env=None, timeout=600):
    """Run Python source in `count` fresh processes that form one torch group. Returns their exit codes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": count}
    log.write_text("")
    processes = []
    for rank in range(count):
        own = group | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": count} if count > 1 else {}
        environment = {**os.environ, **{name: str(value) for name, value in (own | (env or {})).items()}}
        processes.append(_context().Process(target=_rank, args=(source, str(log), environment)))
        processes[-1].start()
    for process in processes:
        process.join(timeout)
        timeout = 5 if process.exitcode else timeout
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


@functools.cache
def _context():
    """The warm server, unless one of its imports has started CUDA."""
    trial = _CONTEXT.Process(target=_start_cuda)
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):  # the server does not inherit sys.path
        trial.start()
    trial.join()
    return _CONTEXT if trial.exitcode == 0 else multiprocessing.get_context("spawn")


def _start_cuda():
    import torch

    if torch.cuda.is_available():
        torch.cuda.init()


def _rank(source, log, environment):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.dont_write_bytecode = True
    exec(source, {"Path": Path, "os": os})


def at_step(step, statement):
    """Source for `before` that runs a statement as a step ends: recorded, and not yet saved."""
    return f"""
import signal
from expspec.runtime.recorder import Recorder
_original = Recorder.on_step_end
def _on_step_end(self, args, state, control, **keywords):
    _original(self, args, state, control, **keywords)
    if state.global_step == {step}:
        {statement}
Recorder.on_step_end = _on_step_end
"""


def killed_at(step):
    return at_step(step, "os.kill(os.getpid(), signal.SIGKILL)")


def same_weights(a, b):
    """Whether two folders hold bit-identical safetensors."""
    first, second = ({file.name: file.read_bytes() for file in folder.glob("*.safetensors")} for folder in (a, b))
    assert first, f"{a} holds no weights"
    return first == second
