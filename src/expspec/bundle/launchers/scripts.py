"""The shell scripts of a bundle, and the values that their templates share."""

from typing import Any

from expspec.bundle.engine import engine_environment, needs_accelerate_launch
from expspec.bundle.templating import render
from expspec.bundle.wheel import WHEEL
from expspec.plan.allocation import allocation
from expspec.plan.plan import Plan
from expspec.plan.vllm import server_devices, server_options
from expspec.record.names import ALREADY_FINISHED, BUNDLE, MODEL, PROBED, STOP_REQUEST
from expspec.spec.slurm import Slurm

VERIFYING = "Verifying the run."


def common_scripts(plan: Plan) -> dict[str, bytes]:
    """The scripts that do not depend on the launcher."""
    files = {"install.sh": render_script("install.sh", plan, install=plan.spec.target.install or "", wheel=WHEEL)}
    if server_devices(plan.spec):
        files["vllm.sh"] = render_script("vllm.sh", plan, options=server_options(plan.spec))
    return files


def render_script(template: str, plan: Plan, **values: Any) -> bytes:
    return render(template, **_shared_values(plan) | values)


def _environment(plan: Plan) -> dict[str, str]:
    target = plan.spec.target
    values = {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": "1", "TOKENIZERS_PARALLELISM": "false"}
    if target.offline:
        values |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
    if target.vllm:
        values["VLLM_NO_USAGE_STATS"] = "1"
    if target.secrets:
        values["EXPSPEC_SECRETS"] = ",".join(target.secrets)
    return values | target.env | engine_environment(plan)


def _shared_values(plan: Plan) -> dict[str, Any]:
    target = plan.spec.target
    slurm = target.slurm or Slurm()
    return {
        "version": plan.version,
        "digest": plan.contract.digest,
        "purpose": plan.purpose,
        "restarts_nodes": False,
        "environment": _environment(plan),
        "setup": target.setup,
        "modules": slurm.modules,
        "image": target.image,
        "container": slurm.container,
        "mounts": "".join(f",{folder}:{folder}" for folder in slurm.mounts),
        "nodes": allocation(plan.spec).nodes,
        "training_nodes": target.nodes,
        "cpu_ranks": target.devices_per_node if target.device == "cpu" else 0,
        "through_accelerate": needs_accelerate_launch(plan),
        "finished_code": ALREADY_FINISHED,
        "stop_request": STOP_REQUEST,
        "kept_bundle": BUNDLE,
        "model": PROBED if plan.purpose == "probe" else MODEL,
        "verifying": VERIFYING,
    }
