"""Checkpoints: recording each one, keeping the newest and the best, and saving one when the job is asked to stop."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.bundle.resume import altered, manifest
from expspec.bundle.run_spec import label_checkpoint
from expspec.core.errors import RuleViolation
from expspec.core.staging import make_readable
from expspec.core.text import display_path, join_words
from expspec.plan.allocation import checkpoint_minutes
from expspec.plan.expectations import RESUMABLE
from expspec.plan.methods import method_of
from expspec.record.events import Checkpoint, Pause
from expspec.record.names import STOP_REQUEST, checkpoint_name
from expspec.runtime.compat.types import Arguments, Control, State, Trainer
from expspec.runtime.job import Job
from expspec.runtime.processes import STOP_SIGNALS, SUPERVISOR
from expspec.spec.model import Spec
from expspec.spec.pins import ModelSource
from expspec.verify.weights.checkpoints import checkpoints_in
from expspec.weights.folder import ADAPTER_CONFIG

_PR_SET_PDEATHSIG = 1
_EXPORTED_FROM_CHECKPOINT = (".safetensors", ".safetensors.index.json", "trainer_state.json")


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


def epoch_steps(trainer: Trainer) -> int:
    """The optimizer steps in one epoch of a trainer that has begun training."""
    return max(1, -(-len(trainer.callback_handler.train_dataloader) // trainer.args.gradient_accumulation_steps))


def minutes_in_job(spec: Spec) -> float:
    """The minutes between this job's checkpoints by time, or 0."""
    return checkpoint_minutes(spec, in_slurm_job="SLURM_JOB_ID" in os.environ)


class Checkpoints(TrainerCallback):
    """Records each checkpoint once it is complete, and only then deletes older ones.

    `best` is the step to export in place of the last one. Its checkpoint is never deleted.

    A job that saves by time marks as temporary each checkpoint that only the clock or a stop request asked for, unless
    `train.keep_checkpoints` can mean no others.
    """

    def __init__(self, job: Job, trainer: Trainer, request: StopRequest) -> None:
        self.job, self.trainer, self.request = job, trainer, request
        self.keep = job.spec.train.keep_checkpoints
        self.each_epoch = job.spec.train.save_every == "epoch"
        self.saved = {event.step: event for event in job.record.events(Checkpoint) if event.step <= job.resume_from}
        self.best: int | None = None
        self.paused = False
        self._marks: dict[str, bool] = {}
        self._rollout = method_of(job.spec).steps_per_rollout(job.plan.batch)
        self._saves_by_time = minutes_in_job(job.spec) > 0
        are_kept = not self._saves_by_time or (self.keep and not job.spec.train.save_every)
        self._unasked = {} if are_kept else {"temporary": True}

    def ends_rollout(self, step: int) -> bool:
        """Whether a resume from this step is exact. Checkpoints do not contain rollouts."""
        return step % self._rollout == 0

    def on_train_begin(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        """Remove what a killed launch saved in part. This launch saves at other steps, so it would not replace them."""
        if not (self._saves_by_time and self.job.writer.is_main):
            return
        segments = self.job.record.segments
        trained = {step.step for segment in segments for step in segment.steps}
        lasting = {event.step for segment in segments for event in segment.events(Checkpoint) if not event.temporary}
        for step, folder in checkpoints_in(self.job.run_dir).items():
            if step > state.global_step and step in trained - lasting:
                shutil.rmtree(folder, ignore_errors=True)

    def on_step_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        """Stop if asked to, but only at the end of a rollout."""
        step, self._marks = state.global_step, {}
        # The trainer's own `epoch` strategy also saves wherever it stops, even weights that are not finite.
        if self.each_epoch and not self.job.recorder.stopped:
            control.should_save |= step % epoch_steps(self.trainer) == 0 or control.should_training_stop
        if self.request.made() and not control.should_training_stop and self.ends_rollout(step):
            self._marks = {} if control.should_save else self._unasked
            self.paused = control.should_save = control.should_training_stop = True
        if control.should_save:
            self._clear(step)

    def on_save(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        self.trainer.accelerator.wait_for_everyone()
        writer, step = self.job.writer, state.global_step
        marks, self._marks = self._marks, {}
        if not writer.is_main:
            return
        folder = self._folder(step)
        name_the_base(folder, self.job.spec.model)
        label_checkpoint(folder, self.job.plan.contract, step)
        make_readable(folder)
        self.saved[step] = Checkpoint(step=step, files=manifest(folder), **marks)
        writer.write(self.saved[step])
        self._delete_old()
        if self.paused:
            writer.write(Pause(step=step))
            self.request.answer(step)

    def save_as_best(self, step: int, control: Control) -> None:
        """Have the trainer save the step that is ending. The earlier best is deleted once that is done."""
        self.best = step
        self._marks, control.should_save = {"as_best": True}, True
        self._clear(step)

    def save_by_time(self, step: int, control: Control) -> None:
        """Have the trainer save the step that is ending, which nothing else has asked for."""
        self._marks, control.should_save = self._unasked, True
        self._clear(step)

    def delete_temporary(self) -> None:
        """On rank 0, once the final model is recorded: delete what was saved only for a resume."""
        self._delete([step for step, event in self.saved.items() if event.temporary and step != self.best])

    def keep_as_best(self, step: int) -> None:
        """Keep a step that is already saved, or that is the last and will be exported from memory."""
        self.best = step
        if self.job.writer.is_main and step in self.saved:  # until then, a resume would need the earlier best
            self._delete_old()

    def resume_with_best(self, step: int | None) -> None:
        """Keep an earlier launch's best step. If its weights are gone, fail now and not after training."""
        self.best = step
        if step is not None and self.job.writer.is_main:
            self._intact_files(step)

    def export_best(self, folder: Path) -> int | None:
        """Replace the weights and trainer state in an export of the last step with the best step's, and return it."""
        if self.best is not None and self.best != self.trainer.state.global_step:
            for name in self._intact_files(self.best):
                shutil.copyfile(self._folder(self.best) / name, folder / name)
            self.job.writer.say(f"Exporting step {self.best}, which has the best held-out score.")
        return self.best

    def _intact_files(self, step: int) -> list[str]:
        """The files of a checkpoint that an export needs. Raises RuleViolation if one changed or is missing."""
        listed = self.saved[step].files if step in self.saved else {}
        files = {name: file for name, file in listed.items() if name.endswith(_EXPORTED_FROM_CHECKPOINT)}
        if (damaged := altered(self._folder(step), files)) or not files:
            message = (
                f"{display_path(self._folder(step))} has the best held-out score, and "
                f"{join_words(damaged, 'and') or 'its weights'} changed or went missing after the save."
            )
            fix = "Restore it, or delete it and the later checkpoints to train those steps again. Then resume."
            raise RuleViolation(RESUMABLE.fail(message, fix=fix, field="eval.export"))
        return list(files)

    def _delete_old(self) -> None:
        regular = [step for step, event in self.saved.items() if not (event.as_best or event.temporary)]
        kept = {self.best, *(regular[-self.keep :] if self.keep else regular)}
        if self.saved[newest := max(self.saved)].temporary:
            kept.add(newest)
        self._delete(self.saved.keys() - kept)

    def _delete(self, steps: Collection[int]) -> None:
        for step in steps:
            shutil.rmtree(self._folder(step), ignore_errors=True)
            del self.saved[step]

    def _clear(self, step: int) -> None:
        """Remove a partial checkpoint that a killed launch left."""
        if self.job.writer.is_main:
            shutil.rmtree(self._folder(step), ignore_errors=True)
        self.trainer.accelerator.wait_for_everyone()

    def _folder(self, step: int) -> Path:
        return self.job.run_dir / checkpoint_name(step)
