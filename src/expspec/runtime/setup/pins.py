"""Reporting files that the job opened which are unpinned, or differ from their pin."""

from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.core.findings import Finding
from expspec.runtime.compat.types import Trainer
from expspec.runtime.file_reads import FileReads, originals
from expspec.runtime.job import Build, Feature, Job


class WatchedFiles(Feature[Trainer]):
    """Starts watching opened files, before any other feature imports the user's code."""

    def configure(self, build: Build) -> None:
        job = self.job
        self.reads = FileReads(
            job.pinned,
            originals(job.plan.contract, job.plan.carried) | job.inputs.code,
            job.plan.contract.root,
            job.run_dir,
        )
        if job.inputs.code or job.inputs.has_image_files:
            self.reads.start()

    def attach(self, trainer: Trainer) -> None:
        if self.job.inputs.code:
            trainer.add_callback(_Reports(self.job, self.reads))


class _Reports(TrainerCallback):
    """Reports the findings of all ranks together, since only one rank may have read a file."""

    def __init__(self, job: Job, reads: FileReads) -> None:
        self.writer, self.reads = job.writer, reads
        self.reported: set[str] = set()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        found: list[Finding] = gather_object(self.reads.take())
        fresh = {finding.message: finding for finding in found if finding.message not in self.reported}
        self.reported.update(fresh)
        self.writer.report(*fresh.values())

    on_train_begin = on_train_end = on_step_end
