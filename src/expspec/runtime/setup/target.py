"""The target: starting the engine, and proving how many ranks really run, and under which."""

import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expspec.plan.batch import ranks
from expspec.plan.engine import ZERO_STAGES
from expspec.record.names import BUNDLE
from expspec.runtime.engine import engine_of
from expspec.runtime.engine.cpu_emulation import allow_on_cpu
from expspec.runtime.engine.sharded import shard_layers
from expspec.runtime.engine.ulysses import parallelism, with_ulysses
from expspec.runtime.job import Build, Feature
from expspec.runtime.wrapping import overridden

_GROUP_OF_ONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


class Ranks(Feature):
    """Late, so that it wraps the other features' trainer, and so that what the engine holds has the last word."""

    order = 90

    def configure(self, build: Build) -> None:
        target = self.spec.target
        if target.strategy not in ZERO_STAGES:
            # accelerate imports DeepSpeed wherever it is installed, which costs time, and can fail without nvcc.
            sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]

        class OneDeviceEach(build.trainer_class):  # type: ignore[name-defined]
            def __init__(self, *, args: Any, **keywords: Any) -> None:
                args._n_gpu = min(args.n_gpu, 1)  # a lone process would multiply the batch by the GPUs that it sees
                if target.device == "cpu" and target.strategy != "ddp":
                    allow_on_cpu(args)
                super().__init__(args=args, **keywords)

        build.trainer_class = OneDeviceEach

    def observe(self, trainer: Any) -> Mapping[str, Any]:
        engine, world = engine_of(trainer), trainer.accelerator.num_processes
        per_node = min(world, int(os.environ.get("LOCAL_WORLD_SIZE", world)))
        return {
            "target.nodes": world // per_node,
            "target.devices_per_node": per_node,
            "target.strategy": engine.name,
            "target.micro_batch_size": trainer.args.per_device_train_batch_size,
            "target.sequence_parallel": getattr(trainer.model_wrapped, "sequence_parallel_size", 1),
            **engine.settings(),
        }


class Sharding(Feature):
    """What FSDP2 and DeepSpeed have in common."""

    order = 85

    def applies(self) -> bool:
        return self.spec.target.strategy != "ddp"

    def configure(self, build: Build) -> None:
        for key in build.arguments.keys() & {"fsdp_config", "deepspeed"}:
            build.arguments[key] = str(self.job.run_dir / BUNDLE / build.arguments[key])
        if ranks(self.spec) == 1 and "LOCAL_RANK" not in os.environ:
            os.environ.update(_GROUP_OF_ONE)
        target = self.spec.target
        if target.sequence_parallel > 1:
            replicas = self.job.plan.batch.replicas
            build.arguments["parallelism_config"] = parallelism(target.sequence_parallel, replicas, target.attention)
            build.trainer_class = with_ulysses(build.trainer_class)

    def attach(self, trainer: Any) -> None:
        """The trainer would save DeepSpeed's 16-bit copies, and gather all of an adapter's base under FSDP2."""

        def save_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
            engine_of(trainer).export(Path(output_dir or trainer.args.output_dir))

        trainer.save_model = save_model


class FullSharding(Feature):
    order = 85

    def applies(self) -> bool:
        return self.spec.target.strategy == "fsdp2"

    def configure(self, build: Build) -> None:
        # As `accelerate launch` would set them. They choose the process group's backends, and how weights are loaded.
        os.environ.update({"ACCELERATE_USE_FSDP": "true", "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"})
        if self.spec.grpo:
            from trl.trainer import grpo_trainer

            as_one_unit = grpo_trainer.prepare_fsdp

            def prepare_reference(model: Any, accelerator: Any) -> Any:
                shard_layers(model, accelerator)
                return as_one_unit(model, accelerator)

            grpo_trainer.prepare_fsdp = prepare_reference

    def attach(self, trainer: Any) -> None:
        accelerator = trainer.accelerator
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"  # any model that is loaded later is needed on all ranks
        # Otherwise each rank holds the whole gradient, unsharded, until an update's last pass.
        accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        if self.spec.train.precision == "bf16":
            shard = accelerator._prepare_fsdp2

            def shard_without_fp32_copy(*arguments: Any) -> Any:
                with overridden(accelerator.state, _mixed_precision="no"):
                    return shard(*arguments)

            accelerator._prepare_fsdp2 = shard_without_fp32_copy


class DeepSpeed(Feature):
    order = 85

    def applies(self) -> bool:
        return self.spec.target.strategy in ZERO_STAGES

    def configure(self, build: Build) -> None:
        """torch would warn of DeepSpeed's calls on every one of them, hundreds of times a step."""
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

    def attach(self, trainer: Any) -> None:
        """accelerate takes this over from DeepSpeed in any case, and would warn of a mismatch."""
        trainer.accelerator.gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
