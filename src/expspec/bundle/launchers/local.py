"""The scripts that start a job, and the file that each scheduler takes."""

from typing import Any

from expspec.bundle.engine import engine_environment, engine_files, needs_launcher
from expspec.bundle.launchers.slurm import sbatch_lines
from expspec.bundle.templating import render
from expspec.bundle.wheel import WHEEL
from expspec.plan.allocation import allocation
from expspec.plan.plan import Plan
from expspec.plan.vllm import server_devices, server_options
from expspec.record.names import ALREADY_FINISHED, BUNDLE, MODEL, STOP_REQUEST
from expspec.spec.model import Spec
from expspec.spec.site import Slurm

VERIFYING = "Verifying the run."


def launcher_files(plan: Plan) -> dict[str, bytes]:
    spec, values = plan.spec, _values(plan)
    files = {"install.sh": render("install.sh", **values, install=spec.target.install or "", wheel=WHEEL)}
    if spec.target.launcher == "slurm":
        files["launch.sh"] = render("submit.sh", **values)
        files["job.sbatch"] = render("job.sbatch", **values, sbatch=sbatch_lines(spec))
    else:
        files["launch.sh"] = render("launch.sh", **values, instead=how_to_start(spec))
    if server_devices(spec):
        files["vllm.sh"] = render("vllm.sh", **values, options=server_options(spec))
    return files | engine_files(plan)


def how_to_start(spec: Spec) -> str | None:
    """What to do with a bundle that cannot be started from this machine alone."""
    launcher, nodes = spec.target.launcher, allocation(spec).nodes
    if launcher == "kubernetes":
        return "To start it on Kubernetes, run `kubectl create -f kubernetes.yaml` in the bundle."
    if launcher == "skypilot":
        return "To start it with SkyPilot, run `sky launch skypilot.yaml` in the bundle."
    if launcher == "local" and nodes > 1:
        return (
            f"Run launch.sh on each of {nodes} nodes, with one run folder that all of them see, EXPSPEC_NODE_RANK "
            f"from 0 to {nodes - 1}, and the address of node 0 in EXPSPEC_MAIN_HOST. Or set `target.launcher`."
        )
    return None


def environment(plan: Plan) -> dict[str, str]:
    target = plan.spec.target
    values = {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": "1", "TOKENIZERS_PARALLELISM": "false"}
    if target.offline:
        values |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
    if target.vllm:
        values["VLLM_NO_USAGE_STATS"] = "1"
    if target.secrets:
        values["EXPSPEC_SECRETS"] = ",".join(target.secrets)
    return values | target.env | engine_environment(plan)


def _values(plan: Plan) -> dict[str, Any]:
    target = plan.spec.target
    slurm = target.slurm or Slurm()
    return {
        "version": plan.version,
        "digest": plan.contract.digest,
        "launcher": target.launcher,
        "environment": environment(plan),
        "setup": target.setup,
        "modules": slurm.modules,
        "image": target.image,
        "container": slurm.container,
        "mounts": "".join(f",{folder}:{folder}" for folder in slurm.mounts),
        "nodes": allocation(plan.spec).nodes,
        "training_nodes": target.nodes,
        "cpu_ranks": target.devices_per_node if target.device == "cpu" else 0,
        "through_launcher": needs_launcher(plan),
        "finished_code": ALREADY_FINISHED,
        "stop_request": STOP_REQUEST,
        "kept_bundle": BUNDLE,
        "model": MODEL,
        "verifying": VERIFYING,
    }
