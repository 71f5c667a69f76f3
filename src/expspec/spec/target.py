"""The `target` section: where and how the job runs. Nothing here is part of the digest."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from expspec.spec.base import Count, Section, setting
from expspec.spec.gpu import GpuFacts


class Vllm(Section):
    """Sample GRPO's rollouts with vLLM."""

    mode: Literal["colocate", "server"] = setting(
        "colocate", doc="On the trainer's GPUs, or as a server on GPUs of its own.", trl=("vllm_mode", "use_vllm")
    )
    tensor_parallel: Count = setting(1, doc="GPUs that share one copy of the model.", trl="vllm_tensor_parallel_size")
    memory_share: float | None = setting(
        None,
        doc="The share of each GPU's memory that vLLM takes. Default: 0.3 colocated, 0.9 as a server.",
        trl="vllm_gpu_memory_utilization",
        gt=0,
        le=1,
    )


class Target(Section):
    """The hardware, the engine and the launcher."""

    device: Annotated[str, AfterValidator(lambda name: "cpu" if name.lower() == "cpu" else name.upper())] = setting(
        doc="`cpu`, or a GPU's name, such as `H100` or `A100-80GB`.", trl="use_cpu"
    )
    gpu: GpuFacts | None = setting(None, doc="Describes `device`, where the table of GPUs lacks it or has it wrong.")
    nodes: Count = setting(1, doc="The number of machines.", le=4096)
    devices_per_node: Count = setting(1, doc="GPUs, or CPU processes, on each machine.", le=1024)
    strategy: Literal["ddp", "fsdp2", "zero2", "zero3"] = setting(
        "ddp", doc="How the work is split over devices.", trl=("fsdp", "fsdp_config", "deepspeed")
    )
    launcher: Literal["local", "slurm", "kubernetes", "skypilot"] = setting("local", doc="What starts the job.")
    micro_batch_size: Count | None = setting(
        None,
        doc="Sequences per device and pass. Default: the largest number up to 8 that divides the batch and fits.",
        trl="per_device_train_batch_size",
    )
    sequence_parallel: Count = setting(
        1, doc="Devices that share each sequence (Ulysses).", trl=("parallelism_config", "sp_size")
    )
    attention: Literal["sdpa", "eager", "flash_attention_2", "flash_attention_3"] = setting(
        "sdpa", doc="The attention kernel.", trl="attn_implementation"
    )
    cudnn_attention: bool = setting(True, doc="`false` turns off cuDNN's attention kernel in every worker.")
    vllm: Vllm | None = setting(None, doc="Sample rollouts with vLLM instead of transformers.")
