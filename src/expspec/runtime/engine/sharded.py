"""FSDP2 and DeepSpeed ZeRO, where each rank holds only a shard of what the optimizer updates."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from expspec.runtime.compat.engines import layer_class_names, offload_policies, uncompiled
from expspec.runtime.compat.tensor_names import keep_base_names
from expspec.runtime.compat.trainer import save_state_dict
from expspec.runtime.compat.types import Accelerator, Trainer
from expspec.runtime.engine.base import Engine

PIECES = 16
"""DeepSpeed keeps a rank's weights in a few flat tensors. They are split so that the weight probe samples enough."""


class Sharded(Engine):
    is_sharded = True

    def whole(self, parameter: torch.Tensor) -> torch.Tensor:
        """Gather a parameter from all ranks, in the precision in which the optimizer updates it."""
        raise NotImplementedError

    def export(self, folder: Path) -> None:
        """Gather the tensors to rank 0's host memory one at a time, and save.

        An adapter's frozen base is not gathered.
        """
        model, saves = self.trainer.model, self.trainer.args.should_save
        is_adapter = hasattr(model, "peft_config")
        gathered: dict[int, torch.Tensor] = {}
        state = {}
        for name, tensor in model.state_dict(keep_vars=True).items() if not is_adapter else self._adapter():
            if id(tensor) not in gathered:  # tied weights must stay one tensor, or both would be saved
                whole = self.whole(tensor).detach()
                gathered[id(tensor)] = whole.to("cpu", copy=True) if saves else torch.empty(0)
            state[name] = gathered[id(tensor)]
        if saves:
            keep_base_names(model)
            save_state_dict(self.trainer, folder, state)
            if not is_adapter and self.dtypes() == {torch.float32}:
                _declare_fp32(folder / "config.json")

    def _in_ram(self) -> bool:
        """Whether the weights that the optimizer updates are on the CPU."""
        return all(tensor.device.type == "cpu" for tensor in self.weights())

    def _adapter(self) -> list[tuple[str, torch.Tensor]]:
        named = self.trainer.model.named_parameters(remove_duplicate=False)
        return [(name, parameter) for name, parameter in named if parameter.requires_grad]


class Fsdp2(Sharded):
    """FSDP2: each parameter is a DTensor, and a torch optimizer updates this rank's shard of it."""

    def __init__(self, trainer: Trainer) -> None:
        _reshard(trainer.model)
        super().__init__(trainer)

    @staticmethod
    def runs(trainer: Trainer) -> bool:
        return isinstance(uncompiled(trainer.model), FSDPModule)

    @property
    def name(self) -> str:
        ranks = self.trainer.accelerator.num_processes
        sharded = (
            isinstance(parameter, DTensor) and parameter.device_mesh.size() == ranks for parameter in self.trainable
        )
        return "fsdp2" if all(sharded) else "fsdp2 over part of the model"

    @property
    def cpu_offload(self) -> str:
        modules = (module for module in self.trainer.model.modules() if isinstance(module, FSDPModule))
        offloads = [isinstance(policy, CPUOffloadPolicy) for module in modules for policy in offload_policies(module)]
        if not any(offloads):
            return "none"
        return "all" if all(offloads) and self._in_ram() else "part of the model"

    def weights(self) -> list[torch.Tensor]:
        return [self.master(tensor) for tensor in super().weights()]

    def parameters(self) -> dict[str, torch.Tensor]:
        _reshard(self.trainer.model)
        return super().parameters()

    def shard(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor

    def master(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.shard(parameter)

    def whole(self, parameter: torch.Tensor) -> torch.Tensor:
        if not isinstance(parameter, DTensor):
            return parameter
        shard: Any = parameter.detach()
        if (gathers_on := parameter.device_mesh.device_type) != "cpu" and shard.device.type == "cpu":  # offloaded
            shard = shard.to(gathers_on)
        return shard.full_tensor()  # type: ignore[no-any-return]

    def export(self, folder: Path) -> None:
        _reshard(self.trainer.model)
        super().export(folder)

    def _keep_norm(self, norm: Any, *_: Any) -> None:
        super()._keep_norm(self.whole(norm))


class Zero(Sharded):
    """DeepSpeed ZeRO: it steps inside `backward` on flat copies of the weights, and clips and skips by itself."""

    def __init__(self, trainer: Trainer) -> None:
        self.deepspeed = trainer.model_wrapped
        self.zero = self.deepspeed.optimizer
        self.stage = int(self.deepspeed.zero_optimization_stage())
        super().__init__(trainer)

    @staticmethod
    def runs(trainer: Trainer) -> bool:
        deepspeed = sys.modules.get("deepspeed")
        return deepspeed is not None and isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)

    @property
    def name(self) -> str:
        partitioned = all(hasattr(parameter, "ds_tensor") for parameter in self.trainable)
        return f"zero{self.stage}" if partitioned or self.stage < 3 else "zero3 over part of the model"

    @property
    def cpu_offload(self) -> str:
        zero = self.zero
        optimizer = getattr(zero, "offload_optimizer" if self.stage == 3 else "cpu_offload", False) and self._in_ram()
        if getattr(zero, "offload_param", False):
            return "all" if optimizer else "only the weights"
        return "optimizer" if optimizer else "none"

    def settings(self) -> dict[str, Any]:
        deepspeed = self.deepspeed
        settings = {
            "train.max_grad_norm": float(deepspeed.gradient_clipping()),
            "train.batch_size": deepspeed.train_batch_size(),
        }
        for section, field in {"optimizer": "train.optimizer", "scheduler": "train.schedule"}.items():
            if section in deepspeed.config:
                settings[field] = f"DeepSpeed's {deepspeed.config[section].get('type')}"
        return settings

    def weights(self) -> list[torch.Tensor]:
        """The fp32 master weights. At a low learning rate the 16-bit copies can stay unchanged for many steps."""
        if self.stage == 3:
            masters = self.zero.fp32_partitioned_groups_flat
        else:
            masters = [master for group in super()._groups() for master in group]
        return [piece for master in masters for piece in master.detach().view(-1).chunk(PIECES)]

    def shard(self, tensor: torch.Tensor) -> torch.Tensor | None:
        part = getattr(tensor, "ds_tensor", tensor)
        return None if getattr(part, "ds_numel", part.numel()) != part.numel() else part  # swapped out to NVMe

    def master(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.whole(parameter)

    def applied(self) -> bool:
        return self._stepped and self.deepspeed.was_step_applied()

    def whole(self, parameter: torch.Tensor) -> torch.Tensor:
        import deepspeed

        if parameter.requires_grad and (master := deepspeed.utils.safe_get_full_fp32_param(parameter)) is not None:
            return master.to(self.weights()[0].dtype)
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    def _groups(self) -> list[list[torch.Tensor]]:
        names = ("bit16_groups", "fp16_groups", "bf16_groups")
        return next((getattr(self.zero, name) for name in names if hasattr(self.zero, name)), None) or super()._groups()

    def _keep_norm(self, norm: Any, *_: Any) -> None:
        """Record the norm. After an overflow ZeRO-3 still reports the previous step's, and it reports NaN as -1."""
        super()._keep_norm(norm)
        if getattr(self.zero, "overflow", False) or (self.grad_norm or 0) < 0:
            self.grad_norm = math.inf

    def _on_step(self, *_: Any) -> None:
        self._stepped = bool(self.held)


def shard_layers(model: Any, accelerator: Accelerator) -> None:
    """Shard each layer of a frozen model separately, so that a forward pass never gathers the whole model."""
    plugin = accelerator.state.fsdp_plugin
    policy = plugin.mixed_precision_policy or MixedPrecisionPolicy()
    for module in reversed(list(model.modules())):
        if type(module).__name__ in layer_class_names(model):
            fully_shard(module, mesh=accelerator.torch_device_mesh, mp_policy=policy, offload_policy=plugin.cpu_offload)


def _reshard(model: Any) -> None:
    """Free gathered weights, which some modules keep after a forward pass without a backward pass, as in sampling."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _declare_fp32(path: Path) -> None:
    """Set the saved config's dtype to fp32.

    transformers writes the compute dtype, and loading in it would round the update.
    """
    config = json.loads(path.read_text())
    for section in (config, *config.values()):
        if isinstance(section, dict) and "dtype" in section:
            section["dtype"] = "float32"
    path.write_text(json.dumps(config, indent=2) + "\n")
