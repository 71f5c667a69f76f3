"""Reporting files that the job opened which are unpinned, or differ from their pin."""

import os
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.core.findings import Finding
from expspec.runtime.compat.types import Trainer
from expspec.runtime.file_reads import FileReads
from expspec.runtime.job import Build, Feature, Job
from expspec.spec.pins import Function, clone_top, is_url, locate


class WatchedFiles(Feature[Trainer]):
    """Starts watching opened files, before any other feature imports the user's code."""

    def configure(self, build: Build) -> None:
        job = self.job
        self.reads = FileReads(job.pinned, _originals(job) | job.inputs.code, job.plan.contract.root, job.run_dir)
        if job.inputs.code or job.inputs.has_image_files:
            self.reads.start()

    def attach(self, trainer: Trainer) -> None:
        if self.job.inputs.code:
            trainer.add_callback(_Reports(self.job, self.reads))


def _originals(job: Job) -> dict[str, str]:
    """The hash of each pinned file by its path in the working tree, which the code may open instead of the copy."""
    contract, code, carried = job.plan.contract, job.spec.code, job.plan.carried
    is_remote = code is not None and is_url(code.git)
    places: dict[str, tuple[str, Path]] = {}
    for field, name in carried.paths.items():
        section = contract.pinned[field]
        if isinstance(section, Function) and (section.sha256 or not is_remote):
            places[Path(name).parts[0]] = (name, contract.local(section.source_file))
    if code is not None and not is_remote and "code" in carried.tops:
        places[Path(carried.tops["code"]).parts[0]] = (carried.tops["code"], clone_top(contract.local(code.git)))
    originals = {}
    for name, digest in carried.sha256.items():
        if place := places.get(Path(name).parts[0]):
            originals[str(locate(place[1], os.path.relpath(name, place[0])))] = digest
    return originals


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
