"""Checking the devices, setting their attention backends, and recording their peak memory."""

import resource
import sys
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from expspec.plan.hardware.gpus import gpu_of
from expspec.record.events import MemoryPeak
from expspec.runtime.compat.types import Trainer
from expspec.runtime.job import Build, Declared, Feature
from expspec.runtime.setup.node_checks import check_node
from expspec.runtime.setup.node_checks import visible_gpus as visible_gpus
from expspec.runtime.writer import RankWriter


class Hardware(Feature[Trainer]):
    """Refuses a node that cannot run the job, and applies `target.cudnn_attention`."""

    def configure(self, build: Build) -> None:
        if gpu := gpu_of(self.spec):
            self.job.writer.report(*check_node(self.job, gpu))
        if not self.spec.target.cudnn_attention:
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.peak = _PeakMemory(self.job.writer)

    def attach(self, trainer: Trainer) -> None:
        self.peak.accelerator = trainer.accelerator
        trainer.add_callback(self.peak)

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        accelerator = trainer.accelerator
        enabled = torch.tensor([int(torch.backends.cuda.cudnn_sdp_enabled())], device=accelerator.device)
        # `true` leaves the choice to torch and the user's code, so only `false` can be violated.
        is_enabled = bool(accelerator.gather(enabled).any())
        cudnn = Declared(True) if self.spec.target.cudnn_attention and not is_enabled else is_enabled
        return {"target.cudnn_attention": cudnn, **self._device(accelerator.device)}

    def _device(self, device: torch.device) -> dict[str, Any]:
        target, gpu = self.spec.target, gpu_of(self.spec)
        if device.type != "cuda":
            return {"target.device": device.type}
        found = visible_gpus()[device.index or 0]
        if gpu is None or not gpu.matches(found.name):
            return {"target.device": found.name}
        observed: dict[str, Any] = {"target.device": target.device}
        if facts := target.gpu:
            # `configure` has already checked that the name and the memory match.
            observed |= {"target.gpu": True, "target.gpu.reports_as": Declared(facts.reports_as)}
            observed["target.gpu.memory_gib"] = Declared(facts.memory_gib)
            observed["target.gpu.compute_capability"] = float("{}.{}".format(*found.capability))
        return observed


class _PeakMemory(TrainerCallback):
    """Records the highest peak memory of any rank, at the end and at each save, after which the job may be killed."""

    def __init__(self, writer: RankWriter) -> None:
        self.writer = writer
        self.accelerator: Any = None
        self.resident_before = _resident_peak()

    def on_save(self, *_: Any, **__: Any) -> None:
        device = self.accelerator.device
        if device.type == "cuda":
            peaks = {
                "allocated": torch.cuda.max_memory_allocated(device),
                "reserved": torch.cuda.max_memory_reserved(device),
            }
        else:
            peaks = {"resident": _resident_peak() - self.resident_before}
        every = self.accelerator.gather(torch.tensor([list(peaks.values())], device=device))
        self.writer.write(MemoryPeak(**dict(zip(peaks, every.amax(dim=0).tolist(), strict=True))))

    on_train_end = on_save


def _resident_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
