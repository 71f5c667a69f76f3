"""What the recorder must ask of the engine that holds the weights and steps the optimizer."""

from pathlib import Path
from typing import Any

import torch

from expspec.runtime.wrapping import listen


class Engine:
    """One process, or DDP: every rank holds all parameters, and a torch optimizer steps them."""

    name = "ddp"

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        self.optimizer = trainer.optimizer
        while hasattr(self.optimizer, "optimizer"):
            self.optimizer = self.optimizer.optimizer
        in_optimizer = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        self.held = [parameter for parameter in self.trainable if id(parameter) in in_optimizer]
        self.grad_norm: float | None = None
        self._stepped = False
        listen(trainer, "_get_grad_norm", self._keep_norm)
        self.optimizer.register_step_pre_hook(self._on_step)

    def weights(self) -> list[torch.Tensor]:
        """This rank's trainable weights, in the precision in which the optimizer updates them."""
        return [parameter.detach() for parameter in self.trainable]

    def dtypes(self) -> set[torch.dtype]:
        return {tensor.dtype for tensor in self.weights()}

    def begin_step(self) -> None:
        self.grad_norm, self._stepped = None, False

    def applied(self) -> bool:
        """A loss scaler skips an overflowing step inside a fused optimizer, whose hooks fire all the same."""
        overflowed = self.grad_norm is not None and self.grad_norm - self.grad_norm != 0
        return self._stepped and not (overflowed and self.trainer.accelerator.scaler is not None)

    def export(self, folder: Path) -> None:
        """Save the whole model, or the adapter. Every rank calls this."""
        self.trainer.save_model(str(folder), _internal_call=True)

    def _keep_norm(self, norm: Any, *_: Any) -> None:
        self.grad_norm = None if norm is None else float(norm)

    def _on_step(self, *_: Any) -> None:
        self._stepped = any(parameter.grad is not None for parameter in self.held)


def engine_of(trainer: Any) -> Engine:
    """The engine of a trainer whose training has begun."""
    if not hasattr(trainer, "_expspec_engine"):
        trainer._expspec_engine = Engine(trainer)
    return trainer._expspec_engine
