"""What to tell the user after an out-of-memory error."""

import re
import shlex
import traceback
from textwrap import shorten

from expspec.core.findings import Finding
from expspec.core.secrets import redact_text
from expspec.core.text import display_path
from expspec.plan.expectations import JOB_RUNS
from expspec.plan.micro_batch import OUT_OF_MEMORY, obstacle, smaller_micro_batch
from expspec.record.events import Begin
from expspec.record.reader import read_record
from expspec.runtime.job import Job

_ON_THE_HOST = re.compile(r"DefaultCPUAllocator|Cannot allocate memory")
_SIZES = re.compile(r"[Tt]ried to allocate [\d.]+ \w+|has a total capacity of [\d.]+ \w+ of which [\d.]+ \w+ is free")


def out_of_memory(job: Job, error: BaseException, where: str) -> Finding | None:
    """The finding for an error that says that memory ran out, or None. `where` says where the traceback is."""
    if not isinstance(error, MemoryError) and not (
        isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(str(error))
    ):
        return None
    on_host = isinstance(error, MemoryError) or bool(_ON_THE_HOST.search(str(error)))
    record = read_record(job.run_dir)
    has_begun = bool(record and record.segments[-1].last(Begin))
    frames = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
    if not has_begun:
        when, advice = "before training began", _less_for_weights(job)
    elif "generate" in frames:
        when, advice = "while generating", _less_for_sampling(job)
    else:
        when, advice = "while training", _less_for_a_pass(job)
    if on_host and job.spec.target.device != "cpu":
        advice = "Give the job more RAM (`target.ram_gib`, under a scheduler), and launch again with `--resume`."
    sizes = ". The GPU ".join(_SIZES.findall(str(error))) or shorten(redact_text(str(error)), 200) or "MemoryError"
    message = f"{'The node' if on_host else 'A GPU'} ran out of memory {when}: {sizes.rstrip('.')}."
    return JOB_RUNS.fail(message, fix=f"{advice} {where}")


def _less_for_a_pass(job: Job) -> str:
    spec, batch = job.spec, job.plan.batch
    micro = smaller_micro_batch(batch)
    if micro and not obstacle(spec):
        folder = display_path(job.run_dir)
        command = ["expspec", "run", f"{folder}/spec.yaml", "--resume", "--set", f"target.micro_batch_size={micro}"]
        return f"Continue with a smaller micro-batch and the same global batch: `{shlex.join(command)}`."
    if micro:
        return f"Start a new run with `target.micro_batch_size: {micro}`."
    if not spec.train.activation_checkpointing:
        return "The micro-batch size is already 1. Set `train.activation_checkpointing: true`, and resume."
    return f"The micro-batch size is already 1. {_less_for_weights(job)} Shorter sequences also help."


def _less_for_sampling(job: Job) -> str:
    if job.spec.grpo is None:
        return "Lower `eval.batch_size`, or the length of held-out answers."
    if job.spec.target.vllm:
        return "Lower `target.vllm.memory_share` or `eval.batch_size`."
    return (
        "Each device samples its whole share of a rollout at once, whatever the micro-batch size. Use more GPUs, "
        "`target.vllm`, or a lower `grpo.prompts_per_rollout`."
    )


def _less_for_weights(job: Job) -> str:
    target = job.spec.target
    if target.vllm and target.vllm.mode == "colocate":
        return "Lower `target.vllm.memory_share`, or use more or larger GPUs."
    if target.strategy == "ddp":
        return "Use larger GPUs, or start a new run with a sharded `target.strategy` or `target.cpu_offload`."
    return "Use more or larger GPUs" + ("." if target.cpu_offload == "all" else ", or `target.cpu_offload`.")
