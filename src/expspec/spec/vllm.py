"""The `target.vllm` section."""

from typing import Literal

from expspec.spec.base import Count, Positive, Section, setting


class Vllm(Section):
    """Sample GRPO's rollouts with vLLM."""

    mode: Literal["colocate", "server"] = setting(
        "colocate", doc="Run vLLM on the training GPUs, or as a server on separate GPUs.", trl=("vllm_mode", "use_vllm")
    )
    tensor_parallel: Count = setting(
        1,
        doc="vLLM's tensor parallel size. A server uses this many GPUs in addition to the training ones.",
        trl="vllm_tensor_parallel_size",
    )
    own_node: bool | None = setting(None, doc="Run the server on an extra node. Default: only if `nodes` is above 1.")
    memory_share: float | None = setting(
        None,
        doc="The fraction of each GPU's memory that vLLM uses. Default: 0.3 colocated, 0.9 as a server.",
        trl="vllm_gpu_memory_utilization",
        gt=0,
        le=1,
    )
    max_logprob_gap: Positive | None = setting(
        0.2,
        doc="The run stops and fails if the trainer's and vLLM's log-probabilities keep differing by more than this, "
        "in nats per token. `null` disables the check.",
    )
    check_sync: bool = setting(
        True,
        doc="The run stops and fails if the trainer's weights change and vLLM's do not. `false` disables the check.",
    )
