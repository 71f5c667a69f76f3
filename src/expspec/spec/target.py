"""The `target` section: where and how the job runs. Nothing here is part of the digest."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from expspec.spec.base import Count, Many, NonNegative, Section, setting
from expspec.spec.gpu import GpuFacts
from expspec.spec.kubernetes import Kubernetes
from expspec.spec.site import Folder, Line, Text, Variable
from expspec.spec.skypilot import Skypilot
from expspec.spec.slurm import Slurm
from expspec.spec.vllm import Vllm


class Target(Section):
    """The hardware, the distributed strategy and the launcher."""

    device: Annotated[str, AfterValidator(lambda name: "cpu" if name.lower() == "cpu" else name.upper())] = setting(
        doc="`cpu`, or a GPU's name, such as `H100` or `A100-80GB`.", trl="use_cpu"
    )
    gpu: GpuFacts | None = setting(None, doc="Describes `device`, if expspec's GPU table lacks it or is wrong.")
    nodes: Count = setting(1, doc="The number of training nodes.", le=4096)
    devices_per_node: Count = setting(
        1, doc="Training GPUs, or CPU processes, per node. The world size is `nodes` times this.", le=1024
    )
    strategy: Literal["ddp", "fsdp2", "zero2", "zero3"] = setting(
        "ddp",
        doc="The data-parallel strategy: DDP, FSDP2, or DeepSpeed ZeRO.",
        trl=("fsdp", "fsdp_config", "deepspeed"),
    )
    cpu_offload: Literal["none", "optimizer", "all"] = setting(
        "none",
        doc="What to keep in RAM instead of on the GPUs: `optimizer` (with the gradients) under ZeRO, or `all` (also "
        "the weights) under `fsdp2` or `zero3`.",
    )
    average_head_gradient: bool = setting(
        False,
        doc="Under `fsdp2`, average the gradient of an untied output head over all ranks, where TRL would not. Set it "
        "if "
        "`engine-keeps-contract` warns. It is off by default only so that existing specs keep their weights.",
    )
    launcher: Literal["local", "slurm", "kubernetes", "skypilot"] = setting("local", doc="What starts the job.")
    micro_batch_size: Count | None = setting(
        None,
        doc="Sequences per device in one forward pass. Gradient accumulation makes up the global batch size. "
        "Default: the largest number up to 8 that divides it and fits in memory.",
        trl="per_device_train_batch_size",
    )
    sequence_parallel: Count = setting(
        1,
        doc="The number of devices that each sequence is split over (Ulysses).",
        trl=("parallelism_config", "sp_size"),
    )
    attention: Literal["sdpa", "eager", "flash_attention_2", "flash_attention_3"] = setting(
        "sdpa",
        doc="The attention implementation. If unset, it is `eager` for a model that does not support `sdpa`.",
        trl="attn_implementation",
    )
    cudnn_attention: bool = setting(True, doc="`false` turns off cuDNN's attention kernel in every worker.")
    vllm: Vllm | None = setting(None, doc="Sample rollouts with vLLM instead of transformers.")
    cpus_per_node: Count | None = setting(
        None, doc="CPU cores to request per node. Default: 4 per GPU, or 1 per CPU rank."
    )
    ram_gib: Count | None = setting(None, doc="RAM to request per node, in GiB.")
    checkpoint_minutes: NonNegative | None = setting(
        None,
        doc="Save a checkpoint whenever none was saved for this many minutes, and keep only the newest such one. 0 "
        "turns it off. Default: 30 under a scheduler, unless `train.save_every` is set.",
    )
    image: Line | None = setting(None, doc="The container image that a scheduler runs the job in.")
    install: Line | None = setting(None, doc="Where install.sh gets expspec: a wheel, a clone, or `git+URL@COMMIT`.")
    storage: Folder | None = setting(None, doc="With Kubernetes and SkyPilot, the shared folder for runs and caches.")
    setup: Many[Text] = setting((), doc="Shell commands that the job runs first, such as activating an environment.")
    env: dict[Variable, Text] = setting({}, doc="Environment variables for the job. The values are plain text.")
    secrets: Many[Variable] = setting((), doc="Names of variables, such as `HF_TOKEN`, that the job must be given.")
    offline: bool = setting(False, doc="The nodes have no internet, and use what `expspec prefetch` has cached.")
    slurm: Slurm | None = setting(None, doc="Settings for `launcher: slurm`.")
    kubernetes: Kubernetes | None = setting(None, doc="Settings for `launcher: kubernetes`.")
    skypilot: Skypilot | None = setting(None, doc="Settings for `launcher: skypilot`.")

    @property
    def chooses_attention(self) -> bool:
        """Whether `attention` is written in the spec."""
        return "attention" in self.model_fields_set
