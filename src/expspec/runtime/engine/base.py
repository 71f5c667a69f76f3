"""The unsharded engine, and the base class of the sharded ones."""

from pathlib import Path
from typing import Any

import torch

from expspec.runtime.compat.engines import uncompiled
from expspec.runtime.compat.trainer import on_grad_norm, save_model
from expspec.runtime.compat.types import Trainer


class Engine:
    """One process, or DDP: every rank holds all parameters, and a torch optimizer steps them."""

    is_sharded = False

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        self.optimizer = trainer.optimizer
        while hasattr(self.optimizer, "optimizer"):
            self.optimizer = self.optimizer.optimizer
        in_optimizer = {id(parameter) for group in self._groups() for parameter in group}
        self.held = [parameter for parameter in self.trainable if id(parameter) in in_optimizer]
        self.grad_norm: float | None = None
        self._stepped = False
        on_grad_norm(trainer, self._keep_norm)
        self.optimizer.register_step_pre_hook(self._on_step)

    @property
    def name(self) -> str:
        """The value of `target.strategy` that describes what is running."""
        wrapped = uncompiled(self.trainer.model_wrapped)
        joined = isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)
        return "ddp" if joined or self.trainer.accelerator.num_processes == 1 else "ranks that share no gradients"

    @property
    def cpu_offload(self) -> str:
        """The value of `target.cpu_offload` that describes what is running."""
        return "none"

    def settings(self) -> dict[str, Any]:
        """The live values of the spec fields that the engine applies instead of the trainer."""
        return {}

    def weights(self) -> list[torch.Tensor]:
        """This rank's trainable weights, in the precision in which the optimizer updates them."""
        return [parameter.detach() for parameter in self.trainable]

    def parameters(self) -> dict[str, torch.Tensor]:
        """The model's parameters by name, the frozen ones too."""
        return dict(self.trainer.model.named_parameters())

    def shard(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """This rank's part of a parameter or of an optimizer's moment. None if it is not in memory."""
        return tensor

    def master(self, parameter: torch.Tensor) -> torch.Tensor:
        """A trainable parameter, or this rank's part of it, in the precision in which the optimizer updates it."""
        return parameter

    def dtypes(self) -> set[torch.dtype]:
        return {tensor.dtype for tensor in self.weights()}

    def begin_step(self) -> None:
        self.grad_norm, self._stepped = None, False

    def applied(self) -> bool:
        """Whether the optimizer stepped. A fused optimizer's hooks fire even when the loss scaler skips an overflow."""
        overflowed = self.grad_norm is not None and self.grad_norm - self.grad_norm != 0
        return self._stepped and not (overflowed and self.trainer.accelerator.scaler is not None)

    def export(self, folder: Path) -> None:
        """Save the whole model, or the adapter. Every rank calls this."""
        save_model(self.trainer, folder)

    def _groups(self) -> list[list[torch.Tensor]]:
        """The model's parameters, as the optimizer has grouped them."""
        return [group["params"] for group in self.optimizer.param_groups]

    def _keep_norm(self, norm: Any, *_: Any) -> None:
        self.grad_norm = None if norm is None else float(norm)

    def _on_step(self, *_: Any) -> None:
        self._stepped = any(parameter.grad is not None for parameter in self.held)
