"""Running each stage of a smoke test in a process of its own, with one import of the training stack for all."""

import atexit
import contextlib
import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

from expspec.features import import_used, used_features
from expspec.plan.batch import ranks
from expspec.plan.methods import method_of
from expspec.runtime.processes import Child
from expspec.sources.model import read_config
from expspec.spec.model import Spec


def can_fork(spec: Spec) -> bool:
    """CUDA does not survive a fork, macOS's libraries do not either, and torchrun starts its own ranks."""
    return sys.platform == "linux" and spec.target.device == "cpu" and ranks(spec) == 1


def import_stack(spec: Spec, model: Path) -> None:
    """Import what every stage needs, and compute nothing: torch's thread pools do not survive a fork.

    An error is left to the first stage, which records it.
    """
    gc.disable()  # as in train.py
    with contextlib.suppress(Exception):
        importlib.import_module("expspec.runtime.training")
        getattr(importlib.import_module("trl"), method_of(spec).trainer_class)
        features = importlib.import_module("expspec.runtime.assembly").FEATURE_ORDER
        import_used((entry.partition(":")[0] for entry in features), used_features(spec))
        getattr(importlib.import_module("transformers"), read_config(model / "config.json")["architectures"][0])
    for optional in ("deepspeed", "bitsandbytes") if spec.lora else ("deepspeed",):
        with contextlib.suppress(Exception):  # accelerate and PEFT import them wherever they are installed
            importlib.import_module(optional)
    gc.freeze()
    gc.enable()


class ForkedChild(Child):
    """Runs `python SCRIPT ARGUMENTS` or `python -P -m MODULE ARGUMENTS` in a fork of this process."""

    def start(self, command: Sequence[str], environment: Mapping[str, str], log: IO[bytes] | None) -> Any:
        sys.stdout.flush()
        sys.stderr.flush()
        if pid := os.fork():
            return _Fork(pid)
        _become([word for word in command[1:] if word != "-P"], environment)


def _become(words: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Never returns, since the callers above belong to the parent."""
    code: object = 1
    try:
        os.setsid()
        atexit._clear()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ.update(environment)
        if words[0] == "-m":
            sys.argv = words[1:]
            sys.modules.pop(words[1], None)
            runpy.run_module(words[1], run_name="__main__")
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            atexit._run_exitfuncs()  # an environment closes its instances there
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code if isinstance(code, int) else 1)


class _Fork:
    """The part of `subprocess.Popen` that `Child` uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def poll(self) -> int | None:
        if self._code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code

    def wait(self, timeout: float | None = None) -> None:
        since = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - since > timeout:
                raise subprocess.TimeoutExpired("fork", timeout)
            time.sleep(0.01)

    def terminate(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
