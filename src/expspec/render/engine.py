"""The engine's own config files."""

from typing import Any

from expspec.plan.batch import ranks
from expspec.plan.plan import Plan
from expspec.render.templating import render

_MIXED_PRECISION = {"fp32": "no", "bf16-mixed": "bf16", "bf16": "bf16", "fp16-mixed": "fp16"}


def engine_files(plan: Plan) -> dict[str, bytes]:
    return {"accelerate.yaml": render("accelerate.yaml", accelerate=_accelerate(plan))}


def engine_environment(plan: Plan) -> dict[str, str]:
    """Variables that the engine needs in every rank."""
    return {"CUDA_VISIBLE_DEVICES": ""} if plan.spec.target.device == "cpu" else {}


def needs_launcher(plan: Plan) -> bool:
    """Whether the ranks must be started by `accelerate launch`."""
    return ranks(plan.spec) > 1


def _accelerate(plan: Plan) -> dict[str, Any]:
    """Several CPU ranks also start as MULTI_GPU: accelerate's own CPU mode would run one."""
    count = ranks(plan.spec)
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if count > 1 else "NO",
        "mixed_precision": _MIXED_PRECISION[plan.spec.train.precision],
        "num_machines": plan.spec.target.nodes,
        "num_processes": count,
        "main_process_port": 0,
    }
