"""A CPU version of TRL 1.15's log-probability kernel, which needs Triton and a GPU. TRL 1.16 has its own."""

from types import SimpleNamespace
from typing import Any

import torch

from expspec.runtime.compat.releases import TRL


def add_cpu_kernel() -> None:
    """On TRL 1.15, score tensors that are on the CPU with plain torch. Other releases and devices are not affected."""
    if TRL != (1, 15):
        return
    from trl.trainer import utils

    kernel = utils._ChunkedLogProbFunction

    def apply(hidden: torch.Tensor, *arguments: Any) -> Any:
        function = _token_scores if kernel is None or hidden.device.type == "cpu" else kernel.apply
        return function(hidden, *arguments)

    utils._ChunkedLogProbFunction = SimpleNamespace(apply=apply)


def _token_scores(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    temperature: float,
    _chunk_size: int,
    softcap: float | None,
    scale: float,
    wanted: tuple[str, ...],
) -> tuple[torch.Tensor | None, ...]:
    """Each target's log-probability, then the optional outputs in the kernel's order. It holds all the logits."""
    logits = torch.nn.functional.linear(hidden, weight, bias).float() * scale
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) / temperature
    logprobs = logits.log_softmax(dim=-1)
    optional = {
        "entropy": lambda: -(logprobs.exp() * logprobs).sum(dim=-1),
        "log_sum_sq_probs": lambda: (2 * logprobs.detach()).logsumexp(dim=-1),
        "mean_logits": lambda: logits.detach().mean(dim=-1),
        "is_top1": lambda: logits.argmax(dim=-1) == targets,
    }
    chosen = logprobs.gather(1, targets.unsqueeze(1)).squeeze(1)
    return chosen, *(compute() if name in wanted else None for name, compute in optional.items())
