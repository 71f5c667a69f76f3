"""`launcher: skypilot`: a task that uploads the bundle and local inputs, and runs launch.sh on each node."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expspec.bundle.launchers.base import Launcher
from expspec.bundle.launchers.manifests import job_name, job_variables, launch_script, manifest, without_empty
from expspec.bundle.templating import shell
from expspec.plan.allocation import allocation
from expspec.plan.hardware.gpus import gpu_of
from expspec.plan.local_inputs import uploads
from expspec.plan.overlay import STORAGE
from expspec.plan.plan import Plan
from expspec.plan.skypilot import Machines, machines_of
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec

HOME = "~/expspec"
BUCKET = "/expspec-bucket"
BUCKET_SCRIPT = "bucket_sync.py"
IDLE_MINUTES = 5


class SkypilotLauncher(Launcher):
    editable_files = ("skypilot.yaml", ".skyignore")
    starts_without_expspec = True

    def files(self, plan: Plan, common: Mapping[str, bytes], inputs: Inputs, folder: Path) -> dict[str, bytes]:
        target, machines = plan.spec.target, machines_of(plan.spec)
        relies_on_setup = machines.when_done == "down" and not (machines.volume or machines.site.bucket)
        values = {"own_python": target.image is None, "mounted_storage": target.storage if relies_on_setup else None}
        return {
            "launch.sh": launch_script(plan, self.how_to_start(plan.spec), **values),
            "skypilot.yaml": _task(plan, machines, common, inputs, folder),
            ".skyignore": b"",  # without it, SkyPilot leaves out the files that git ignores, such as a wheel
            **({BUCKET_SCRIPT: Path(__file__).with_name(BUCKET_SCRIPT).read_bytes()} if machines.site.bucket else {}),
        }

    def how_to_start(self, spec: Spec) -> str:
        launch = "sky jobs launch" if machines_of(spec).is_managed else "sky launch"
        return f"To start it with SkyPilot, run the `{launch}` command at the top of skypilot.yaml, in the bundle."


def _task(plan: Plan, machines: Machines, files: Mapping[str, bytes], inputs: Inputs, folder: Path) -> bytes:
    target, name, bucket = plan.spec.target, job_name(plan), machines.site.bucket
    storage = target.storage or (STORAGE if machines.volume else None)
    local = uploads(plan.contract, inputs)
    # Nest the spec's folder on the node deep enough for every `..` in its paths.
    root = f"{HOME}/inputs" + "/spec" * max((Path(path).parts.count("..") for path in local), default=0)
    mounts = {
        os.path.normpath(f"{root}/{path}"): os.path.relpath(real, folder.resolve()) for path, real in local.items()
    }
    task = without_empty(
        name=name,
        num_nodes=allocation(plan.spec).nodes,
        resources=_resources(plan.spec, machines),
        file_mounts={
            f"{HOME}/bundle": ".",
            **mounts,
            **({BUCKET: {"source": bucket, "mode": "MOUNT"}} if bucket else {}),
        },
        volumes={storage: machines.volume} if machines.volume else None,
        envs=job_variables(plan, files),
        secrets=dict.fromkeys(target.secrets),
        run=_run(plan, shell(storage) if storage else HOME, root, has_bucket=bool(bucket)),
    )
    launch = f"sky jobs launch -n {name}" if machines.is_managed else f"sky launch -c {name}"
    command = " ".join([launch, "skypilot.yaml", *(f"--secret {secret}" for secret in target.secrets)])
    return manifest("skypilot.yaml", plan, [task], command=command, machines=machines, idle_minutes=IDLE_MINUTES)


def _resources(spec: Spec, machines: Machines) -> dict[str, Any]:
    target, size, gpu, site = spec.target, allocation(spec), gpu_of(spec), machines.site
    autostop = {"idle_minutes": IDLE_MINUTES, "down": machines.when_done == "down"}
    return without_empty(
        infra=site.infra,
        accelerators=f"{gpu.skypilot if gpu else target.device}:{size.gpus}" if size.gpus else None,
        cpus=f"{size.cpus}+",
        memory=size.ram_gib and f"{size.ram_gib}+",
        use_spot=site.use_spot,
        disk_size=site.disk_gib,
        network_tier=site.network_tier,
        image_id=target.image and f"docker:{target.image.removeprefix('docker:').removeprefix('//')}",
        autostop=None if machines.when_done == "keep" else autostop,
    )


def _run(plan: Plan, storage: str, root: str, *, has_bucket: bool) -> str:
    run = f"runs/{job_name(plan)}"
    launch = f'bash {HOME}/bundle/launch.sh "$storage/{run}" --resume'
    sync = f'"${{EXPSPEC_PYTHON:-python3}}" -I {HOME}/bundle/{BUCKET_SCRIPT} "$storage/{run}" {BUCKET}/{run}'
    other_nodes = [
        "# SkyPilot kills every node when one fails, so only the first, which gives the verdict, reports a failed run.",
        "if [[ $SKYPILOT_NODE_RANK != 0 ]]; then",
        f"  {launch} && status=0 || status=$?",
        "  exit $((status == 1 || status == 3 ? 0 : status))",
        "fi",
    ]
    lines = [
        f"storage={storage}",
        f"export EXPSPEC_ROOT={root}",
        "export EXPSPEC_CACHE=$storage/cache/expspec HF_HOME=$storage/cache/huggingface",
        "export EXPSPEC_NODE_RANK=$SKYPILOT_NODE_RANK EXPSPEC_MAIN_HOST=${SKYPILOT_NODE_IPS%%[[:space:]]*}",
        *(other_nodes if allocation(plan.spec).nodes > 1 else []),
        f"exec {sync} \\\n  {launch}" if has_bucket else f"exec {launch}",
    ]
    return "\n".join([*lines, ""])
