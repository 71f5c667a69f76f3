"""The RAM that a GPU job needs on its first node, which also gathers what is saved. All in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.models.layout import text_config
from expspec.plan.arguments import load_dtype
from expspec.plan.engine import fsdp_config
from expspec.plan.hardware.gpus import GIB
from expspec.plan.hardware.memory import FP32, gib, offloaded, optimizer_bytes
from expspec.plan.hardware.workload import Workload
from expspec.spec.model import Spec

HOST_MEMORY_FITS = Rule(
    "host-memory-fits",
    reason="Weights pass through the node's RAM when they are loaded and saved, and stay there under CPU offload. When "
    "RAM runs out, the system kills the job without a message.",
    fix="Give the job more RAM. Under a scheduler, `target.ram_gib` asks for it.",
)

PROCESS = 3 * GIB
"""An allowance for each rank's Python, torch, CUDA and NCCL."""
SAFETENSORS_SHARD = 50 * 10**9
_DTYPE = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class HostEstimate:
    """`phases` has the tensors that are in RAM in each phase of the job. `certain` is a lower bound on the peak."""

    phases: dict[str, int]
    processes: int
    certain: int

    @property
    def phase(self) -> str:
        """The phase with the peak, as in "while it loads the model"."""
        return max(self.phases, key=self.phases.__getitem__)

    @property
    def peak(self) -> int:
        return self.processes + max(self.phases.values())


def host_estimate(spec: Spec, work: Workload, config: Mapping[str, Any]) -> HostEstimate:
    here = spec.target.devices_per_node
    resident = offloaded(work) * here
    loading, surely_loading = _loading(spec, work, config)
    export = work.trainable * work.trained
    states = work.trainable * optimizer_bytes(work)
    if work.strategy == "ddp":  # saved from the GPU, one file at a time
        gathered, export, checkpoint = 0.0, min(export, SAFETENSORS_SHARD), 0.0
    elif work.strategy == "fsdp2":  # rank 0 gathers the weights, and then the optimizer's state
        checkpoint = max(export, states)
        gathered = checkpoint if spec.train.save_every else export
    else:  # each rank loads its own part on a resume
        gathered, checkpoint = export, states / work.ranks * here
    phases = {
        "trains": resident,
        "loads the model": loading,
        "saves the model": resident + export,
        "saves or loads a checkpoint": resident + checkpoint,
    }
    certain = max(surely_loading, resident + gathered)
    return HostEstimate({name: round(size) for name, size in phases.items()}, PROCESS * here, round(certain))


def _loading(spec: Spec, work: Workload, config: Mapping[str, Any]) -> tuple[float, float]:
    """The RAM for loading, and the part of it that is certain.

    transformers maps the files, which takes no RAM that the system could not take back. It copies the tensors that it
    casts, and the experts that it stacks. 4-bit weights go straight to the GPU, and ZeRO-3 shards as it loads.
    """
    if work.strategy == "zero3" or work.linear < work.compute:
        return 0, 0
    dtype = load_dtype(spec)
    stored = next((str(part[key]) for part in (config, text_config(config)) for key in _DTYPE if part.get(key)), None)
    experts = sum(module.elements for module in work.model.modules if module.kind == "experts")
    one = (experts if stored == dtype else work.model.elements) * (FP32 if dtype == "float32" else 2)
    only_first = work.strategy == "fsdp2" and fsdp_config(spec)["cpu_ram_efficient_loading"]
    copies = 1 if only_first else spec.target.devices_per_node
    # DDP moves each model to the GPU once it is loaded. The other engines do that when training begins, on all ranks.
    moves_early = work.strategy == "ddp"
    is_cast = stored not in (None, dtype)
    return one * copies * (1 + (work.reference and not moves_early)), is_cast * one * (1 if moves_early else copies)


def judge_request(spec: Spec, host: HostEstimate) -> Finding:
    """Compare with `target.ram_gib`. Only a warning, since many schedulers give a job more than it asks for."""
    needs = f"A node needs about {gib(host.peak)} of RAM while the job {host.phase}"
    details = {"field": "target.ram_gib", "observed": host.peak}
    if spec.target.ram_gib is None:
        return HOST_MEMORY_FITS.ok(f"{needs}.", **details)
    message, asked = f"{needs}, and `target.ram_gib` is {spec.target.ram_gib:,}.", spec.target.ram_gib * GIB
    if host.peak <= asked:
        return HOST_MEMORY_FITS.ok(message, expected=asked, **details)
    fix = f"Set `target.ram_gib` to {-(-host.peak // GIB):,} or more."
    if host.phase == "loads the model" and spec.target.devices_per_node > 1:
        fix += " `strategy: zero3` shards the model as it loads it."
    return HOST_MEMORY_FITS.warn(message, fix=fix, expected=asked, **details)


def judge_node(certain: int, peak: int, available: int, whose: str) -> Finding:
    """Compare with what the job can really have. `whose` says what sets that limit."""
    has = f"{whose} {gib(available)}"
    details = {"field": "target.ram_gib", "expected": peak, "observed": available}
    fix = f"Give the job {-(-peak // GIB):,} GiB of RAM. Under a scheduler, `target.ram_gib` asks for it."
    if certain > available:
        message = f"The job needs at least {gib(certain)} of RAM for its tensors, and {has}."
        return HOST_MEMORY_FITS.fail(message, fix=fix, **details)
    message = f"The job needs about {gib(peak)} of RAM, and {has}."
    if peak > available:
        return HOST_MEMORY_FITS.warn(message, fix=fix, **details)
    return HOST_MEMORY_FITS.ok(message, **details)
