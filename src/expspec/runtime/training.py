"""One rank's work: build the trainer from the plan, check that it matches the spec, train, and export."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import datasets
import torch
import transformers

from expspec.core.errors import ExpspecError
from expspec.core.hashing import hash_files
from expspec.core.jsonio import to_jsonable
from expspec.core.staging import make_readable
from expspec.plan.expectations import mismatch, mismatches
from expspec.plan.methods import method_of
from expspec.plan.steps import count_steps
from expspec.record.events import Begin, Export
from expspec.record.lineage import read_lineage, write_lineage
from expspec.record.names import LINEAGE, MODEL, checkpoint_name
from expspec.runtime import data_order as order
from expspec.runtime.assembly import build_trainer
from expspec.runtime.checkpoints import Checkpoints, StopRequest, epoch_steps, name_the_base
from expspec.runtime.compat.trainer import skip_training
from expspec.runtime.compat.types import Arguments, Control, GrpoTrainer, State, Trainer
from expspec.runtime.engine import engine_of
from expspec.runtime.failures import PARTIAL_MODEL, record_failure
from expspec.runtime.job import Declared, Feature, Job
from expspec.runtime.prepare import say
from expspec.runtime.progress import ProgressBar
from expspec.runtime.recorder import Recorder
from expspec.runtime.stalls import dump_stacks_on_request
from expspec.weights.stop_tokens import add_stop_tokens


def main(run_dir: Path) -> int:
    """Run one rank. Returns 0 unless it crashed, also after early stopping; `verify` gives the verdict."""
    run_dir = run_dir.resolve()
    try:
        job = Job.open(run_dir)
    except ExpspecError as error:
        say(*error.findings)
        return 2
    try:
        (probe if job.plan.purpose == "probe" else train)(job)
    except (Exception, SystemExit) as error:  # a reward may call `sys.exit`
        record_failure(job, error)
        return 1
    finally:
        job.writer.close()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return 0


def _set_up(job: Job, request: StopRequest) -> tuple[Trainer, list[Feature[Any]]]:
    """The trainer with its recorder, and the features, which are not attached yet."""
    dump_stacks_on_request()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    features: list[Feature[Any]] = []
    with job.pinned.loading_models():
        trainer = build_trainer(job, features)
    job.recorder = Recorder(trainer, job.writer, job.spec.expect, job.record.steps)
    job.checkpoints = Checkpoints(job, trainer, request)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer, features


def probe(job: Job) -> None:
    """Set the trainer up as for training and check its settings, then only sample from it."""
    from expspec.runtime.probe.sampling import Sampling, SamplingDone

    request = StopRequest(job)
    trainer, features = _set_up(job, request)
    trainer.add_callback(_TrainBegin(job, trainer, features, job.recorder, job.checkpoints))
    for feature in features:
        feature.attach(trainer)
    trainer.add_callback(Sampling(job, cast(GrpoTrainer, trainer), request))
    with contextlib.suppress(SamplingDone):
        trainer.train()


def train(job: Job) -> None:
    request = StopRequest(job)
    trainer, features = _set_up(job, request)
    recorder, checkpoints = job.recorder, job.checkpoints
    train_begin = _TrainBegin(job, trainer, features, recorder, checkpoints)
    for callback in (train_begin, recorder, checkpoints):
        trainer.add_callback(callback)
    for feature in features:
        feature.attach(trainer)
    try:
        trainer.train(
            resume_from_checkpoint=str(job.run_dir / checkpoint_name(job.resume_from)) if job.resume_from else None
        )
    finally:
        if train_begin.progress:
            train_begin.progress.close()
    if recorder.stopped:
        job.writer.say(f"Stopped early, at step {trainer.state.global_step}.")
    elif checkpoints.paused:
        job.writer.say(f"Saved step {trainer.state.global_step} and stopped, as asked.")
    else:
        _export(job, trainer)


class _TrainBegin(transformers.TrainerCallback):
    """Records the live settings once the optimizer exists, and stops the job if they differ from the spec."""

    def __init__(
        self, job: Job, trainer: Trainer, features: Sequence[Feature], recorder: Recorder, checkpoints: Checkpoints
    ) -> None:
        self.job, self.trainer, self.features = job, trainer, features
        self.recorder, self.checkpoints = recorder, checkpoints
        self.progress: ProgressBar | None = None

    def on_train_begin(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        job, trainer = self.job, self.trainer
        observed = dict(job.inputs.identities)
        observed |= {f"expect.{name}": Declared(value) for name, value in job.spec.expect}
        observed["train.keep_checkpoints"] = Declared(self.checkpoints.keep)
        for feature in self.features:
            observed |= feature.observe(trainer)
        declared = [path for path, value in observed.items() if isinstance(value, Declared)]
        observed |= {path: observed[path].value for path in declared}
        per_epoch = epoch_steps(trainer)
        sampler, epoch = order.live_sampler(trainer), state.global_step // per_epoch
        order.skip_epochs(sampler, epoch)
        begin = Begin(
            resumed_from=state.global_step,
            steps=state.max_steps,
            steps_per_epoch=per_epoch,
            sequences=len(trainer.train_dataset),
            ranks=args.world_size,
            orders=to_jsonable(order.coming_orders(sampler, epoch, state.num_train_epochs)),
            fields=list(job.plan.contract.entries),
            observed=observed,
            declared=declared,
        )
        job.writer.write(begin)
        planned = count_steps(job.spec, job.plan.batch, len(trainer.train_dataset))
        wrong_length = [mismatch("train.epochs", f"{planned} steps", f"{state.max_steps} steps")]
        job.writer.report(*mismatches(job.plan.contract.entries, observed))
        job.writer.report(*(wrong_length if planned != state.max_steps else []))
        if state.global_step >= state.max_steps:  # killed before the export; the trainer would take one step more
            skip_training(trainer)
        if job.writer.is_main and job.plan.purpose != "probe":
            done = sum(step.effective for step in job.record.steps if step.step <= state.global_step)
            rollout = method_of(job.spec).steps_per_rollout(job.plan.batch)
            self.progress = ProgressBar(state.max_steps, state.global_step, done, rollout)
            self.recorder.listeners.append(self.progress.show)


def _export(job: Job, trainer: Trainer) -> None:
    """Write `model/`. It is renamed into place once complete, and then its hashes are recorded."""
    partial, final = job.run_dir / PARTIAL_MODEL, job.run_dir / MODEL
    for leftover in (partial, partial.with_name(f".{partial.name}")) if job.writer.is_main else ():
        shutil.rmtree(leftover, ignore_errors=True)
    trainer.accelerator.wait_for_everyone()
    engine_of(trainer).export(partial)
    trainer.accelerator.wait_for_everyone()
    if job.writer.is_main:
        (partial / "training_args.bin").unlink(missing_ok=True)  # a pickle, which may hold a token
        (partial / "README.md").unlink(missing_ok=True)  # PEFT's empty template; `expspec card` writes the real one
        trainer.state.save_to_json(str(partial / "trainer_state.json"))
        step = job.checkpoints.export_best(partial) or trainer.state.global_step
        name_the_base(partial, job.spec.model)
        add_stop_tokens(partial, job.path("model"), trusted=True)
        make_readable(partial)
        files = hash_files(partial)
        if lineage := read_lineage(job.run_dir):
            write_lineage(partial, lineage, files)
            files |= hash_files(partial, [LINEAGE])
        shutil.rmtree(final, ignore_errors=True)
        partial.rename(final)
        job.writer.write(Export(step=step, files=files))
        job.checkpoints.delete_temporary()
