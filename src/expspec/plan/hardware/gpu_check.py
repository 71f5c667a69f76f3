"""Comparing the GPUs that a job sees with those that its target requests."""

from collections.abc import Sequence
from dataclasses import dataclass

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.plan.hardware.gpus import Gpu, gpu_named
from expspec.plan.hardware.memory import gib

GPUS_PRESENT = Rule(
    "gpus-present",
    reason="The batch split and the memory estimate assume the target's GPUs. Without a GPU, the trainer would "
    "silently use the CPU.",
    fix="Launch on the GPUs that the spec names, or change `target` and compile again.",
)

# Error correction and the driver take a few percent, which vary from machine to machine.
MIN_MEMORY_FRACTION = 0.9
_OTHER = "Launch on the GPUs that the spec names. If this is one of them, put its name in `target.gpu.reports_as`."


@dataclass(frozen=True)
class Found:
    name: str
    memory: int
    capability: tuple[int, int]
    gfx: str | None = None
    """The architecture of an AMD GPU, such as `gfx942`."""


def judge_gpus(gpu: Gpu, found: Sequence[Found], here: int) -> Finding:
    """Check the GPUs that a process sees (`found`), given that `here` training processes run on its node."""
    if len(found) < here:
        message = (
            f"The job needs {pluralize(here, gpu.name)} on this machine, and torch sees {pluralize(len(found), 'GPU')}."
        )
        fix = "Check the allocation and CUDA_VISIBLE_DEVICES, and that torch is a CUDA build."
        return GPUS_PRESENT.fail(message, fix=fix, field="target.device", expected=here, observed=len(found))
    for index, other in enumerate(found[:here]):
        details = {"field": "target.device", "expected": gpu.name, "observed": other.name}
        if not gpu.matches(other.name):
            message = f"The target is {gpu.name}, and GPU {index} is {other.name}."
            return GPUS_PRESENT.fail(message, fix=_fix(other, gpu, _OTHER), **details)
        if not gpu.mig and other.memory < MIN_MEMORY_FRACTION * gpu.memory:
            message = f"The plan assumes {gib(gpu.memory)}, and GPU {index}, {other.name}, has {gib(other.memory)}."
            return GPUS_PRESENT.fail(
                message, fix=_fix(other, gpu, "Give its size as `target.gpu.memory_gib`."), **details
            )
    return GPUS_PRESENT.ok(f"The job has {here} × {found[0].name} on each machine.", field="target.device")


def _fix(found: Found, asked: Gpu, otherwise: str) -> str:
    known = gpu_named(found.name)
    if known is None or known.name == asked.name:
        return otherwise
    return f"Launch on the GPUs that the spec names, or set `target.device: {known.name}` and compile again."
