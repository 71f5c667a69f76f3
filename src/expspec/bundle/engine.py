"""The config files for accelerate, FSDP2 and DeepSpeed."""

from typing import Any

from expspec.bundle.templating import render
from expspec.core.jsonio import dumps
from expspec.plan.batch import ranks
from expspec.plan.engine import DEEPSPEED_FILE, FSDP_FILE, ZERO_STAGES, deepspeed_config, fsdp_config
from expspec.plan.plan import Plan

_MIXED_PRECISION = {"fp32": "no", "bf16-mixed": "bf16", "bf16": "bf16", "fp16-mixed": "fp16"}


def engine_files(plan: Plan) -> dict[str, bytes]:
    spec = plan.spec
    files = {"accelerate.yaml": render("accelerate.yaml", accelerate=_accelerate(plan))}
    if spec.target.strategy == "fsdp2":
        files[FSDP_FILE] = _json(fsdp_config(spec))
    elif spec.target.strategy in ZERO_STAGES:
        files[DEEPSPEED_FILE] = _json(deepspeed_config(spec, plan.batch))
    return files


def engine_environment(plan: Plan) -> dict[str, str]:
    """Environment variables that every rank needs."""
    return {"CUDA_VISIBLE_DEVICES": ""} if plan.spec.target.device == "cpu" else {}


def needs_accelerate_launch(plan: Plan) -> bool:
    """Whether the ranks must be started by `accelerate launch`."""
    return ranks(plan.spec) > 1


def _accelerate(plan: Plan) -> dict[str, Any]:
    """The accelerate config. Several CPU ranks also use MULTI_GPU, since accelerate's CPU mode starts only one."""
    world_size = ranks(plan.spec)
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if world_size > 1 else "NO",
        "mixed_precision": _MIXED_PRECISION[plan.spec.train.precision],
        "num_machines": plan.spec.target.nodes,
        "num_processes": world_size,
        "main_process_port": 0,
    }


def _json(config: dict[str, Any]) -> bytes:
    return (dumps(config, indent=2) + "\n").encode()
