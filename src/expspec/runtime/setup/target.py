"""The `target` section: setting up DDP, FSDP2 or DeepSpeed, and reading back the engine and world size in use."""

import os
import sys
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch

from expspec.plan.batch import ranks
from expspec.plan.engine import ZERO_STAGES, keeps_head_in_root
from expspec.plan.hardware.toolchain import has_fused_head
from expspec.plan.rules.engine import head_not_averaged
from expspec.record.names import BUNDLE
from expspec.runtime.compat.engines import (
    before_sharding_reference,
    is_sharded_alone,
    shard_head_with_root,
    shard_without_fp32_copy,
)
from expspec.runtime.compat.trainer import replace_save, use_one_gpu
from expspec.runtime.compat.types import Arguments, Trainer
from expspec.runtime.engine import engine_of
from expspec.runtime.engine.cpu_emulation import allow_on_cpu
from expspec.runtime.engine.sharded import shard_layers
from expspec.runtime.engine.ulysses import UlyssesMixin, parallelism
from expspec.runtime.job import Build, Feature
from expspec.runtime.machine import usable_cores

_GROUP_OF_ONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


class OneDeviceMixin(Trainer):
    """Gives each process one device. `emulate_gpus` lets a sharded engine run on CPU ranks."""

    def __init__(self, *, args: Arguments, emulate_gpus: bool, **keywords: Any) -> None:
        use_one_gpu(args)
        if emulate_gpus:
            allow_on_cpu(args)
        super().__init__(args=args, **keywords)


class Distribution(Feature[Trainer]):
    """The world size, the micro-batch size and the engine."""

    def configure(self, build: Build) -> None:
        target = self.spec.target
        if target.strategy not in ZERO_STAGES:
            # accelerate imports DeepSpeed wherever it is installed, which costs time, and can fail without nvcc.
            sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
        build.mixins.append(OneDeviceMixin)
        build.keywords["emulate_gpus"] = target.device == "cpu" and target.strategy != "ddp"

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        engine, world = engine_of(trainer), trainer.accelerator.num_processes
        per_node = min(world, int(os.environ.get("LOCAL_WORLD_SIZE", world)))
        return {
            "target.nodes": world // per_node,
            "target.devices_per_node": per_node,
            "target.strategy": engine.name,
            "target.cpu_offload": engine.cpu_offload,
            "target.micro_batch_size": trainer.args.per_device_train_batch_size,
            "target.sequence_parallel": getattr(trainer.model_wrapped, "sequence_parallel_size", 1),
            **engine.settings(),
        }


class Sharding(Feature[Trainer]):
    """What FSDP2 and DeepSpeed have in common."""

    def applies(self) -> bool:
        return self.spec.target.strategy != "ddp"

    def configure(self, build: Build) -> None:
        for key in build.arguments.keys() & {"fsdp_config", "deepspeed"}:
            build.arguments[key] = str(self.job.run_dir / BUNDLE / build.arguments[key])
        if ranks(self.spec) == 1 and "LOCAL_RANK" not in os.environ:
            os.environ.update(_GROUP_OF_ONE)
        target = self.spec.target
        if target.cpu_offload != "none" and target.device != "cpu" and "OMP_NUM_THREADS" not in target.env:
            # The optimizer runs on the CPU, and torchrun leaves each rank a single thread.
            torch.set_num_threads(max(1, usable_cores() // target.devices_per_node))
        if target.sequence_parallel > 1:
            replicas = self.job.plan.batch.replicas
            build.arguments["parallelism_config"] = parallelism(target.sequence_parallel, replicas, target.attention)
            build.mixins.append(UlyssesMixin)

    def attach(self, trainer: Trainer) -> None:
        """Save through the engine.

        The trainer would save DeepSpeed's 16-bit copies, and gather an adapter's base under FSDP2.
        """
        replace_save(trainer, lambda folder: engine_of(trainer).export(folder))


class Fsdp2Settings(Feature[Trainer]):
    needs = ("fsdp2",)

    def applies(self) -> bool:
        return self.spec.target.strategy == "fsdp2"

    def configure(self, build: Build) -> None:
        # As `accelerate launch` would set them. They choose the process group's backends, and how weights are loaded.
        os.environ.update({"ACCELERATE_USE_FSDP": "true", "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"})
        if self.spec.grpo:
            build.patches.enter_context(before_sharding_reference(shard_layers))

    def attach(self, trainer: Trainer) -> None:
        accelerator = trainer.accelerator
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"  # any model that is loaded later is needed on all ranks
        # Otherwise each rank holds the unsharded gradient throughout gradient accumulation.
        accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        if self.spec.train.precision == "bf16":
            shard_without_fp32_copy(accelerator)
        if keeps_head_in_root(self.spec):
            shard_head_with_root(accelerator, trainer.model)

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        head = trainer.model.get_output_embeddings()
        is_fused = has_fused_head(self.spec, version("trl"))
        if is_fused and ranks(self.spec) > 1 and is_sharded_alone(head) and head.weight.requires_grad:
            self.job.writer.report(head_not_averaged())
        return {}


class DeepSpeedSettings(Feature[Trainer]):
    def applies(self) -> bool:
        return self.spec.target.strategy in ZERO_STAGES

    def configure(self, build: Build) -> None:
        """Silence torch's deprecation warning, which DeepSpeed triggers hundreds of times per step."""
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

    def attach(self, trainer: Trainer) -> None:
        """Set gradient accumulation to DeepSpeed's value, which accelerate would adopt anyway, with a warning."""
        trainer.accelerator.gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
