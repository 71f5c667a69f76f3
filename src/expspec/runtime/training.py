"""One rank's work: build the trainer from the plan, prove that it is what was asked, train, and export."""

import contextlib
import errno
import os
import shutil
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding
from expspec.core.hashing import hash_files
from expspec.core.lineage import LINEAGE, read_lineage, write_lineage
from expspec.core.record import BUNDLE, MODEL, RecordWriter
from expspec.core.secrets import redact_error, redact_text
from expspec.core.text import shown
from expspec.plan.expectations import JOB_RUNS, mismatch, mismatches
from expspec.plan.steps import count_steps
from expspec.runtime import order
from expspec.runtime.checkpoints import Checkpoints, StopRequest
from expspec.runtime.engine import engine_of
from expspec.runtime.job import Build, Feature, Job, features_of
from expspec.runtime.journal import stop_event
from expspec.runtime.prepare import say
from expspec.runtime.progress import ProgressBar
from expspec.runtime.recorder import Recorder

ERROR_FILE = "error.txt"


def main(run_dir: Path) -> int:
    """0 where the record has the whole story, even that of a stopped run; `verify` gives the verdict."""
    run_dir = run_dir.resolve()
    try:
        job = Job.open(run_dir)
    except ExpspecError as error:
        say(*error.findings)
        return 2
    try:
        train(job)
    except Exception as error:
        _record_failure(job, error)
        return 1
    finally:
        job.journal.close()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return 0


def train(job: Job) -> None:
    request = StopRequest(job)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    features = features_of(job)
    trainer = build_trainer(job, features)
    recorder = trainer.expspec_recorder = Recorder(trainer, job.journal, job.spec.expect, job.record.steps)
    checkpoints = Checkpoints(job, trainer, request)
    opening = _Opening(job, trainer, features, recorder, checkpoints)
    trainer.remove_callback(transformers.PrinterCallback)
    for callback in (opening, recorder, checkpoints):
        trainer.add_callback(callback)
    for feature in features:
        feature.attach(trainer)
    try:
        trainer.train(resume_from_checkpoint=f"{job.run_dir}/checkpoint-{job.resume_from}" if job.resume_from else None)
    finally:
        if opening.progress:
            opening.progress.close()
    if recorder.stopped:
        job.journal.say(f"Stopped. {recorder.stopped.message}")
    elif checkpoints.paused:
        job.journal.say(f"Saved step {trainer.state.global_step} and stopped, as asked.")
    else:
        for feature in features:
            feature.finish(trainer)
        _export(job, trainer)


def build_trainer(job: Job, features: Sequence[Feature]) -> Any:
    classes = (trl.GRPOConfig, trl.GRPOTrainer) if job.spec.grpo else (trl.SFTConfig, trl.SFTTrainer)
    arguments = {key: dict(value) if isinstance(value, dict) else value for key, value in job.plan.trainer.items()}
    build = Build(*classes, arguments | {"output_dir": str(job.run_dir)})
    for feature in features:
        feature.configure(build)
    return build.trainer_class(args=build.config_class(**build.arguments), **build.keywords)


class _Opening(transformers.TrainerCallback):
    """Records what took effect once the optimizer exists, and refuses to train anything but the contract."""

    def __init__(
        self, job: Job, trainer: Any, features: Sequence[Feature], recorder: Recorder, checkpoints: Checkpoints
    ) -> None:
        self.job, self.trainer, self.features = job, trainer, features
        self.recorder, self.checkpoints = recorder, checkpoints
        self.progress: ProgressBar | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        job, trainer = self.job, self.trainer
        observed = dict(job.inputs["identities"])
        observed |= {f"expect.{name}": value for name, value in self.recorder.watch.expect}
        observed["train.keep_checkpoints"] = self.checkpoints.keep
        for feature in self.features:
            observed |= feature.observe(trainer)
        passes = len(trainer.callback_handler.train_dataloader)
        per_epoch = max(1, -(-passes // args.gradient_accumulation_steps))
        sampler, epoch = order.live_sampler(trainer), state.global_step // per_epoch
        order.skip_epochs(sampler, epoch)
        job.journal.write(
            "begin",
            resumed_from=state.global_step,
            steps=state.max_steps,
            steps_per_epoch=per_epoch,
            sequences=len(trainer.train_dataset),
            ranks=args.world_size,
            orders=order.coming_orders(sampler, epoch, state.num_train_epochs),
            fields=list(job.plan.contract.entries),
            observed=observed,
        )
        planned = count_steps(job.spec, job.plan.batch, len(trainer.train_dataset))
        wrong_length = [mismatch("train.epochs", f"{planned} steps", f"{state.max_steps} steps")]
        job.journal.report(*mismatches(job.plan.contract.entries, observed))
        job.journal.report(*(wrong_length if planned != state.max_steps else []))
        if state.global_step >= state.max_steps:  # killed before the export; the trainer would take one step more
            trainer._run_epoch = lambda **_: None
        if job.journal.is_main:
            done = sum(step.effective for step in job.record.steps if step.step <= state.global_step)
            self.progress = ProgressBar(state.max_steps, state.global_step, done)
            self.recorder.listeners.append(self.progress.show)


def _export(job: Job, trainer: Any) -> None:
    """`model/` appears only once it is whole, and counts only once the record has its hashes."""
    partial, final = job.run_dir / f".{MODEL}.partial", job.run_dir / MODEL
    if job.journal.is_main:
        shutil.rmtree(partial, ignore_errors=True)
    trainer.accelerator.wait_for_everyone()
    engine_of(trainer).export(partial)
    trainer.accelerator.wait_for_everyone()
    if job.journal.is_main:
        (partial / "training_args.bin").unlink(missing_ok=True)  # a pickle, which may hold a token
        (partial / "README.md").unlink(missing_ok=True)  # PEFT's blank form; the name is left to `expspec card`
        trainer.state.save_to_json(str(partial / "trainer_state.json"))
        files = hash_files(partial)
        if lineage := read_lineage(job.run_dir):
            write_lineage(partial, lineage, files)
            files |= hash_files(partial, [LINEAGE])
        shutil.rmtree(final, ignore_errors=True)
        partial.rename(final)
        job.journal.write("export", step=trainer.state.global_step, files=files)
    if trainer.args.push_to_hub:
        trainer.push_to_hub()


def _record_failure(job: Job, error: Exception) -> None:
    """Any rank may fail alone, so any rank writes this. A full disk may not even take that."""
    findings = error.findings if isinstance(error, ExpspecError) else [_crash(job, error)]
    say(*findings)
    with contextlib.suppress(OSError):
        writer = RecordWriter(job.run_dir)
        for finding in findings:
            writer.write("stop", rank=int(os.environ.get("RANK", 0)), **stop_event(finding))
        writer.close()
    sys.stderr.flush()


def _crash(job: Job, error: Exception) -> Finding:
    with contextlib.suppress(OSError):
        (job.run_dir / ERROR_FILE).write_text(redact_text("".join(traceback.format_exception(error))))
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return JOB_RUNS.fail("The disk is full.", fix="Free some space, and launch again with `--resume`.")
    tops = [str(job.run_dir / BUNDLE / "code"), *job.inputs["tops"].values()]
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(tuple(tops))]
    what = redact_error(error)
    fix = f"The traceback is in {shown(job.run_dir / ERROR_FILE)}."
    if own:
        return JOB_RUNS.fail(
            f"`{own[-1].name}` raised {what}", fix=fix, file=shown(own[-1].filename), line=own[-1].lineno
        )
    return JOB_RUNS.fail(f"The job ended with {what}", fix=fix)
