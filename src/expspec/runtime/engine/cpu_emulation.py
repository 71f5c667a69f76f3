"""Running the real FSDP2 and DeepSpeed on CPU ranks, so that a sharded spec can be tested without a GPU.

Both work over gloo, but accelerate enables them only on GPUs, and silently falls back to DDP on CPUs.
"""

import os
import warnings

from accelerate import DistributedType, ParallelismConfig
from torch.distributed.fsdp import CPUOffloadPolicy

from expspec.runtime.compat.engines import fsdp_arguments, skip_deepspeed_cpu_kernel
from expspec.runtime.compat.types import Arguments


def allow_on_cpu(args: Arguments) -> None:
    """Enable the sharded engine.

    Call it after building the config, which starts the process group, and before the trainer.
    """
    if args.deepspeed:
        _start_deepspeed()
        args.distributed_state.distributed_type = DistributedType.DEEPSPEED
    else:
        args.distributed_state.distributed_type = DistributedType.MULTI_GPU
        if fsdp_arguments(args).get("cpu_offload"):  # pinning memory needs a GPU
            fsdp_arguments(args)["cpu_offload"] = CPUOffloadPolicy(pin_memory=False)
        if args.world_size > 1:  # torch's default mesh is on the accelerator that it was built for
            args.parallelism_config = ParallelismConfig(dp_shard_size=args.world_size)
            warnings.filterwarnings("ignore", "Slicing a flattened dim")


def _start_deepspeed() -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    skip_deepspeed_cpu_kernel()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
