"""Keeping a model that FSDP2 shards whole on each device while it samples, where there is room for that."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from expspec.plan.batch import ranks
from expspec.plan.hardware.memory import ALLOCATOR_SLACK, gib
from expspec.plan.hardware.speed import SAMPLES_UNSHARDED
from expspec.record.events import MemoryEstimate
from expspec.runtime.compat.engines import reshards_after_forward
from expspec.runtime.compat.types import Trainer
from expspec.runtime.job import Feature


class UnshardedSampling(Feature[Trainer]):
    """Gathers each layer once for a call of `generate`, and not for each token. The layers compute the same values."""

    def applies(self) -> bool:
        target = self.spec.target
        gathers = ranks(self.spec) > 1 or target.cpu_offload == "all"
        return target.strategy == "fsdp2" and gathers and self.spec.grpo is not None and target.vllm is None

    def attach(self, trainer: Trainer) -> None:
        self._has_warned = False
        generate = trainer.model.generate

        @functools.wraps(generate)
        def unsharded(*arguments: Any, **keywords: Any) -> Any:
            with kept_gathered(trainer.model) if self._has_room(trainer) else contextlib.nullcontext():
                return generate(*arguments, **keywords)

        trainer.model.generate = unsharded

    def _has_room(self, trainer: Trainer) -> bool:
        """Whether every rank has room now. They must agree, or some would wait for gathers that the others skip."""
        accelerator = trainer.accelerator
        widest = 4 if self.spec.train.precision == "fp32" else 2
        whole = sum(weight.numel() * min(weight.element_size(), widest) for weight in trainer.model.parameters())
        free = int(accelerator.gather(torch.tensor([free_memory(accelerator.device)], device=accelerator.device)).min())
        estimate = self.job.record.segments[-1].last(MemoryEstimate)
        for_sampling = estimate.parts.get("sampling", free / 2) if estimate else free / 2
        has_room = (whole + for_sampling) * (1 + ALLOCATOR_SLACK) <= free
        if not has_room and not self._has_warned:
            self._has_warned = True
            message = (
                f"A device has {gib(free)} free, too little to sample with the whole model on it. So FSDP2 gathers "
                f"{gib(whole)} of weights for every sampled token."
            )
            self.job.writer.report(SAMPLES_UNSHARDED.warn(message, field="target.strategy"))
        return has_room


def free_memory(device: torch.device) -> int:
    """The bytes that this rank can still allocate, counting what torch has cached."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return int(psutil.virtual_memory().available) // torch.distributed.get_world_size()


@contextlib.contextmanager
def kept_gathered(model: Any) -> Iterator[None]:
    """Inside the block, a layer that has been gathered stays so."""
    inner = (module for module in model.modules() if module is not model and isinstance(module, FSDPModule))
    layers = [module for module in inner if reshards_after_forward(module)]
    for layer in layers:
        layer.set_reshard_after_forward(False, recurse=False)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_reshard_after_forward(True, recurse=False)
            layer.reshard()
