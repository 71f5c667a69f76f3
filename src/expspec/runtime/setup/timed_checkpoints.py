"""Saving a checkpoint by time, so that a job that is killed without notice loses little work."""

import shutil
import time
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.core.text import display_path
from expspec.plan.hardware.memory import gib
from expspec.plan.rules.launch import SURVIVES
from expspec.runtime.checkpoints import minutes_in_job
from expspec.runtime.compat.types import Arguments, Control, State, Trainer
from expspec.runtime.job import Feature, Job

WEIGHT_BYTES, MOMENT_BYTES = 4, 8


class TimedCheckpoints(Feature[Trainer]):
    def applies(self) -> bool:
        return minutes_in_job(self.spec) > 0

    def attach(self, trainer: Trainer) -> None:
        trainer.add_callback(_Timer(self.job, trainer))


class _Timer(TrainerCallback):
    """Asks for a save once no other has been made for a while. Rank 0 decides for all ranks.

    It is the last callback, so the others evaluate, save and stop exactly as they would without it.
    """

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job, self.trainer = job, trainer
        self.seconds = 60 * minutes_in_job(job.spec)
        self.since = time.monotonic()
        self.has_warned = False

    def on_save(self, *_: Any, **__: Any) -> None:
        self.since = time.monotonic()

    on_train_begin = on_save

    def on_step_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        checkpoints = self.job.checkpoints
        if not checkpoints.ends_rollout(state.global_step):
            return
        is_free = not (control.should_save or control.should_training_stop)
        is_due = self.job.writer.is_main and is_free and time.monotonic() - self.since >= self.seconds
        if any(gather_object([is_due and self._has_room(state.global_step)])):
            checkpoints.save_by_time(state.global_step, control)

    def _has_room(self, step: int) -> bool:
        """Whether the disk has room for a checkpoint, and for the final model beside it. Warns once if it has not."""
        model, checkpoint = self._estimate()
        if earlier := [*self.job.checkpoints.saved.values()]:
            checkpoint = sum(file.bytes for file in earlier[-1].files.values())
        disk = shutil.disk_usage(self.job.run_dir)
        if not disk.total or disk.free >= model + checkpoint:  # some mounted buckets report no size
            return True
        self.since = time.monotonic()
        if not self.has_warned:
            self.has_warned = True
            message = (
                f"No checkpoint was saved by time at step {step}: it and the final model need about "
                f"{gib(model + checkpoint)}, and {display_path(self.job.run_dir)} has {gib(disk.free)} free."
            )
            fix = "Free some space; the job tries again at each interval. Or set `target.checkpoint_minutes: 0`."
            self.job.writer.report(SURVIVES.warn(message, fix=fix, field="target.checkpoint_minutes"))
        return False

    def _estimate(self) -> tuple[int, int]:
        """The bytes of the final model and of a checkpoint, with fp32 weights and Adam's two moments."""
        sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in self.trainer.model.parameters()]
        trainable = sum(size for size, is_trained in sizes if is_trained)
        saved = trainable if self.job.spec.lora else sum(size for size, _ in sizes)
        return WEIGHT_BYTES * saved, WEIGHT_BYTES * saved + MOMENT_BYTES * trainable
