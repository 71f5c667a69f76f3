"""The scripts and engine configs that start a job."""

from typing import Any

from expspec.core.record import ALREADY_FINISHED, STOP_REQUEST
from expspec.plan.batch import ranks
from expspec.plan.plan import Plan
from expspec.render.templating import render

_MIXED_PRECISION = {"fp32": "no", "bf16-mixed": "bf16", "bf16": "bf16", "fp16-mixed": "fp16"}


def launcher_files(plan: Plan) -> dict[str, bytes]:
    target = plan.spec.target
    launch = render(
        "launch.sh",
        version=plan.version,
        digest=plan.contract.digest,
        environment=environment(plan),
        cpu_ranks=target.devices_per_node if target.device == "cpu" else 0,
        through_launcher=ranks(plan.spec) > 1,
        finished_code=ALREADY_FINISHED,
        stop_request=STOP_REQUEST,
    )
    return {"launch.sh": launch, "accelerate.yaml": render("accelerate.yaml", accelerate=_accelerate(plan))}


def environment(plan: Plan) -> dict[str, str]:
    values = {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": "1", "TOKENIZERS_PARALLELISM": "false"}
    if plan.spec.target.device == "cpu":
        values["CUDA_VISIBLE_DEVICES"] = ""
    return values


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
