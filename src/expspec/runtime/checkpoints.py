"""Checkpoints: recording each one, keeping the newest, and saving one when the job is asked to stop."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.bundle.resume import manifest
from expspec.bundle.run_spec import label_checkpoint
from expspec.core.staging import make_readable
from expspec.plan.methods import method_of
from expspec.record.events import Checkpoint, Pause
from expspec.record.names import STOP_REQUEST, checkpoint_name
from expspec.runtime.compat.types import Arguments, Control, State, Trainer
from expspec.runtime.job import Job
from expspec.runtime.processes import STOP_SIGNALS, SUPERVISOR
from expspec.spec.pins import ModelSource
from expspec.weights.folder import ADAPTER_CONFIG

_PR_SET_PDEATHSIG = 1


class StopRequest:
    """A request to save and stop: SIGTERM or SIGUSR1 to any rank, or a file in the run folder that every node sees."""

    def __init__(self, job: Job) -> None:
        self._file = job.run_dir / STOP_REQUEST
        self._signalled = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            if sys.platform == "linux":  # the thread below cannot run while a hung reward holds the GIL
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            threading.Thread(target=_end_with_launcher, daemon=True).start()

    def _on_signal(self, *_: Any) -> None:
        self._signalled = True

    def made(self) -> bool:
        return any(gather_object([self._signalled or self._file.exists()]))

    def answer(self, step: int) -> None:
        """Write the saved step into the request file. A Slurm job requeues itself only if the file is not empty."""
        self._file.write_text(f"saved step {step}\n")


def _end_with_launcher() -> None:
    """Exit when the launcher does. torchrun starts each worker in its own session, where a SIGKILL would miss it."""
    launcher, supervisor = os.getppid(), int(os.environ.get(SUPERVISOR, os.getpid()))
    with contextlib.suppress(ProcessLookupError):
        while os.getppid() == launcher:
            os.kill(supervisor, 0)
            time.sleep(0.1)
    os._exit(1)


def name_the_base(folder: Path, base: ModelSource) -> None:
    """Make an adapter name its Hub base by repository and revision, not by a path in this machine's cache.

    This is done after saving, since PEFT would otherwise query the Hub at every save.
    """
    path = folder / ADAPTER_CONFIG
    if base.repo and path.is_file():
        config = json.loads(path.read_bytes()) | {"base_model_name_or_path": base.repo, "revision": base.revision}
        path.write_text(json.dumps(config, indent=2, sort_keys=True))


class Checkpoints(TrainerCallback):
    """Records each checkpoint once it is complete, and only then deletes older ones."""

    def __init__(self, job: Job, trainer: Trainer, request: StopRequest) -> None:
        self.job, self.trainer, self.request = job, trainer, request
        self.keep = job.spec.train.keep_checkpoints
        self.saved = [event.step for event in job.record.events(Checkpoint) if event.step <= job.resume_from]
        self.paused = False
        self._rollout = method_of(job.spec).steps_per_rollout(job.plan.batch)

    def on_step_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        """Stop if asked to, but only at the end of a rollout, since checkpoints do not contain rollouts."""
        if self.request.made() and not control.should_training_stop and state.global_step % self._rollout == 0:
            self.paused = control.should_save = control.should_training_stop = True
        if control.should_save:
            if self.job.writer.is_main:  # remove a partial checkpoint that a killed launch left
                shutil.rmtree(self.job.run_dir / checkpoint_name(state.global_step), ignore_errors=True)
            self.trainer.accelerator.wait_for_everyone()

    def on_save(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        self.trainer.accelerator.wait_for_everyone()
        writer, run_dir, step = self.job.writer, self.job.run_dir, state.global_step
        if not writer.is_main:
            return
        folder = run_dir / checkpoint_name(step)
        name_the_base(folder, self.job.spec.model)
        label_checkpoint(folder, self.job.plan.contract, step)
        make_readable(folder)
        writer.write(Checkpoint(step=step, files=manifest(folder)))
        self.saved.append(step)
        while self.keep and len(self.saved) > self.keep:
            shutil.rmtree(run_dir / checkpoint_name(self.saved.pop(0)), ignore_errors=True)
        if self.paused:
            writer.write(Pause(step=step))
            self.request.answer(step)
