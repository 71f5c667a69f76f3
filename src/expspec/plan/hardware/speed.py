"""Settings that work, but so slowly that the job may not finish."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import duration
from expspec.plan.allocation import save_seconds
from expspec.plan.hardware.gpus import GIB, Gpu
from expspec.plan.hardware.memory import disk, gib, unsharded_sampling
from expspec.plan.hardware.workload import Workload
from expspec.spec.model import Spec
from expspec.spec.slurm import Slurm

SAMPLES_UNSHARDED = Rule(
    "sampling-stays-unsharded",
    reason="FSDP2 frees each layer after it has run. Unless the whole model can stay on each GPU during sampling, "
    "every layer is gathered again for every sampled token.",
    fix="Sample with vLLM (`target.vllm`), or use GPUs with more memory.",
)
SAVES_IN_TIME = Rule(
    "checkpoint-saves-in-time",
    reason="Under FSDP2 one process writes the whole checkpoint. If Slurm's time limit comes first, the steps since "
    "the last checkpoint are lost.",
    fix="Raise `target.slurm.save_seconds`.",
)

WRITE_SPEED = 1 * GIB
"""The bytes per second that one process is assumed to write to shared storage."""


def judge_speed(spec: Spec, work: Workload, gpu: Gpu) -> Iterator[Finding]:
    if work.strategy != "fsdp2":
        return
    if work.sampled and (work.ranks > 1 or work.cpu_offload == "all"):
        whole, peak = unsharded_sampling(work)
        if peak <= gpu.memory:
            message = f"The whole model ({gib(whole)}) can stay on each GPU during sampling."
            yield SAMPLES_UNSHARDED.ok(message, field="target.strategy")
        else:
            message = (
                f"Sampling with the whole model on each GPU would take {gib(peak)}, and the {gpu.name} has "
                f"{gib(gpu.memory)}. So FSDP2 will gather {gib(whole)} of weights for every sampled token."
            )
            yield SAMPLES_UNSHARDED.warn(message, field="target.strategy", expected=gpu.memory, observed=peak)
    if spec.target.launcher == "slurm":
        size, notice = disk(work)[1], save_seconds(spec.target.slurm or Slurm())
        if (seconds := size / WRITE_SPEED) > notice:
            message = (
                f"Rank 0 writes each checkpoint of {gib(size)} alone, which takes {duration(seconds)} at 1 GiB/s. "
                f"The job is told to save {duration(notice)} before its time limit."
            )
            fix = f"Set `target.slurm.save_seconds` to {round(seconds * 1.5, -2):.0f}, unless your storage is faster."
            yield SAVES_IN_TIME.warn(message, fix=fix, field="target.strategy")
