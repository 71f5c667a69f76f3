"""Trainer arguments, config files and packages for the distributed strategy: DDP, FSDP2 or DeepSpeed."""

from typing import Any

from expspec.plan.batch import Batch
from expspec.plan.methods import method_of
from expspec.spec.model import Spec

BITSANDBYTES = "0.50.2"
DEEPSPEED = "0.20.3"
DEEPSPEED_FILE = "deepspeed.json"
FSDP_FILE = "fsdp.json"
ZERO_STAGES = {"zero2": 2, "zero3": 3}
OFFLOADS = {"ddp": (), "zero2": ("optimizer",), "zero3": ("optimizer", "all"), "fsdp2": ("all",)}
"""The values of `target.cpu_offload` that each strategy supports."""


def engine_requirements(spec: Spec) -> dict[str, str | None]:
    """The packages that the engine adds to the training stack, each with its exact version."""
    packages: dict[str, str | None] = {}
    if spec.target.strategy in ZERO_STAGES:
        packages["deepspeed"] = DEEPSPEED
    if (spec.lora and spec.lora.quantize) or steps_with_bitsandbytes(spec):
        packages["bitsandbytes"] = BITSANDBYTES
    return packages


def keeps_head_in_root(spec: Spec) -> bool:
    """Whether FSDP2 must not make the output head a unit of its own, whose gradient TRL would not average."""
    return spec.target.average_head_gradient or spec.target.cpu_offload == "all"


def steps_with_bitsandbytes(spec: Spec) -> bool:
    return spec.train.optimizer.endswith("bit")


def engine_arguments(spec: Spec, batch: Batch) -> dict[str, Any]:
    """The arguments with which the trainer sets up FSDP2 or DeepSpeed itself, so that any launcher works."""
    arguments: dict[str, Any] = {"use_cpu": spec.target.device == "cpu"}
    if spec.target.strategy == "fsdp2":
        arguments |= {"fsdp": True, "fsdp_config": FSDP_FILE}
    elif spec.target.strategy in ZERO_STAGES:
        arguments["deepspeed"] = DEEPSPEED_FILE
    return arguments


def fsdp_config(spec: Spec) -> dict[str, Any]:
    return {
        "version": 2,
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "reshard_after_forward": True,
        "state_dict_type": "FULL_STATE_DICT",
        # Only the first rank reads the weights. GRPO may load a second model, which nothing would send to the others.
        "cpu_ram_efficient_loading": not (method_of(spec).samples_rollouts or (spec.lora and spec.lora.quantize)),
        **({"cpu_offload": True} if spec.target.cpu_offload == "all" else {}),
    }


def deepspeed_config(spec: Spec, batch: Batch) -> dict[str, Any]:
    """The DeepSpeed config. It has no optimizer or scheduler, so DeepSpeed uses the trainer's, as in the spec."""
    precision = spec.train.precision
    bf16 = {"enabled": precision.startswith("bf16"), "check_grad_overflow": True}
    if precision == "bf16":
        bf16 |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    # The loss scaler behaves like torch's, which the other engines use.
    fp16 = {"enabled": precision == "fp16-mixed", "initial_scale_power": 16, "loss_scale_window": 2000, "hysteresis": 1}
    # `auto` sizes a buffer by the model's width. DeepSpeed's own defaults take gigabytes, whatever the model.
    zero: dict[str, Any] = {"stage": ZERO_STAGES[spec.target.strategy], "reduce_bucket_size": "auto"}
    if zero["stage"] == 3:
        zero |= {"stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
    offload, in_ram = spec.target.cpu_offload, {"device": "cpu", "pin_memory": spec.target.device != "cpu"}
    if offload != "none":
        zero |= {"offload_optimizer": in_ram} | ({"offload_param": in_ram} if offload == "all" else {})
    return {
        "train_micro_batch_size_per_gpu": batch.micro,
        "gradient_accumulation_steps": batch.accumulation,
        "gradient_clipping": spec.train.max_grad_norm,
        "bf16": bf16,
        "fp16": fp16,
        "zero_optimization": zero,
        # accelerate would replace the spec's optimizer with DeepSpeed's Adam, which must be compiled on the node.
        **({} if offload == "none" else {"zero_force_ds_cpu_optimizer": False}),
    }
