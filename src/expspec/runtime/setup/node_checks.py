"""Checking a GPU job's node before any model is loaded: its GPUs, torch's build, the driver, Triton and the RAM."""

import importlib.util
import os
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

import torch

from expspec.core.findings import Finding
from expspec.core.secrets import redact_error
from expspec.core.text import join_words
from expspec.plan.hardware.gpu_check import Found, judge_gpus
from expspec.plan.hardware.gpus import Gpu
from expspec.plan.hardware.host import judge_node
from expspec.plan.hardware.toolchain import TRITON_COMPILES, uses_triton
from expspec.plan.hardware.torch_builds import TorchBuild, how_to_get, judge_driver, judge_kernels
from expspec.record.events import MemoryEstimate
from expspec.runtime.job import Job
from expspec.runtime.machine import missing_build_tools, usable_ram


def visible_gpus() -> list[Found]:
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [Found(d.name, d.total_memory, (d.major, d.minor), getattr(d, "gcnArchName", None)) for d in devices]


def check_node(job: Job, gpu: Gpu) -> Iterator[Finding]:
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    findings = list(_gpus(gpu, here))
    yield from findings
    if all(finding.status != "fail" for finding in findings) and uses_triton(job.spec, version("trl")):
        yield from _triton()
    estimate = job.record.segments[-1].last(MemoryEstimate)
    is_first_node = int(os.environ.get("RANK", 0)) < here
    if estimate and estimate.host_peak and is_first_node and (ram := usable_ram()):
        yield judge_node(int(estimate.host_certain or 0), int(estimate.host_peak), *ram)


def _gpus(gpu: Gpu, here: int) -> Iterator[Finding]:
    build = TorchBuild(str(torch.__version__), torch.version.cuda, torch.version.hip)
    is_for_this_maker = build.hip if gpu.is_amd else build.cuda
    found, cause = [], ""
    try:
        found = visible_gpus()
        if not found and is_for_this_maker:
            torch.cuda.init()  # it raises with the reason why no GPU is seen
    except RuntimeError as error:
        if too_old := judge_driver(build, gpu, str(error)):
            yield too_old
            return
        cause = f" Starting the GPU failed with {redact_error(error)}"
    present = judge_gpus(gpu, found, here)
    if not found and not is_for_this_maker:
        fix = f"torch {build.version} is not built for {'ROCm' if gpu.is_amd else 'CUDA'}."
        present = replace(present, fix=f"{fix} {how_to_get(gpu, build.version)}")
    yield replace(present, message=present.message + cause)
    if present.status == "pass":
        build = replace(build, kernels=tuple(torch.cuda.get_arch_list()))
        if kernels := judge_kernels(build, gpu, found[0].capability, found[0].gfx):
            yield kernels


def _triton() -> Iterator[Finding]:
    """Without Triton, TRL computes in plain torch."""
    if importlib.util.find_spec("triton") is None:
        return
    if not (missing := missing_build_tools()):
        yield TRITON_COMPILES.ok("This node has a C compiler and Python.h.")
        return
    try:  # its extension may be in its cache, or the compiler may find the headers elsewhere
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:
        message = f"Triton cannot build its extension: this node has no {join_words(missing, 'and no')}."
        yield TRITON_COMPILES.fail(message, observed=redact_error(error))
    else:
        yield TRITON_COMPILES.ok("Triton has loaded its extension.")
