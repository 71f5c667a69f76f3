"""`launcher: skypilot`: a task that uploads the bundle and local inputs, installs, and runs launch.sh on each node."""

import os
from collections.abc import Mapping
from pathlib import Path

from expspec.bundle.launchers.base import Launcher
from expspec.bundle.launchers.manifests import STORAGE, job_name, manifest, runs_install, without_empty
from expspec.bundle.launchers.scripts import render_script
from expspec.bundle.templating import shell
from expspec.plan.allocation import allocation
from expspec.plan.hardware.gpus import gpu_of
from expspec.plan.plan import Plan
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec
from expspec.spec.pins import Source, is_url
from expspec.spec.skypilot import Skypilot

HOME = "~/expspec"


class SkypilotLauncher(Launcher):
    editable_files = ("skypilot.yaml",)
    starts_without_expspec = True

    def files(self, plan: Plan, common: Mapping[str, bytes], inputs: Inputs, folder: Path) -> dict[str, bytes]:
        return {
            "launch.sh": render_script("launch.sh", plan, how_to_start=self.how_to_start(plan.spec)),
            "skypilot.yaml": _task(plan, common, inputs, folder),
        }

    def how_to_start(self, spec: Spec) -> str:
        return "To start it with SkyPilot, run `sky launch skypilot.yaml` in the bundle."


def _task(plan: Plan, files: Mapping[str, bytes], inputs: Inputs, folder: Path) -> bytes:
    target, size, gpu, name = plan.spec.target, allocation(plan.spec), gpu_of(plan.spec), job_name(plan)
    site = target.skypilot or Skypilot()
    volume = site.volume or ("expspec" if size.nodes > 1 and target.storage is None else None)
    storage = target.storage or (STORAGE if volume else None)
    uploads = _local_inputs(plan, inputs)
    # Nest the spec's folder on the node deep enough for every `..` in its paths.
    root = f"{HOME}/inputs" + "/spec" * max((Path(path).parts.count("..") for path in uploads), default=0)
    spec_folder = os.path.relpath(plan.contract.root, folder.resolve())
    mounts = {os.path.normpath(f"{root}/{path}"): os.path.normpath(f"{spec_folder}/{path}") for path in uploads}

    python = [] if target.image else [f"export EXPSPEC_PYTHON={HOME}/venv/bin/python"]
    setup = [
        *([] if target.image else [f"[[ -d {HOME}/venv ]] || uv venv --seed --python 3.11 {HOME}/venv"]),
        *python,
        f"bash {HOME}/bundle/install.sh",
    ]
    run = [
        *python,
        f"storage={shell(storage) if storage else HOME}",
        f"export EXPSPEC_ROOT={root}",
        "export EXPSPEC_CACHE=$storage/cache/expspec HF_HOME=$storage/cache/huggingface",
        "export EXPSPEC_NODE_RANK=$SKYPILOT_NODE_RANK EXPSPEC_MAIN_HOST=${SKYPILOT_NODE_IPS%%[[:space:]]*}",
        f'exec bash {HOME}/bundle/launch.sh "$storage/runs/{name}" --resume',
    ]
    resources = without_empty(
        infra=site.infra,
        accelerators=f"{gpu.skypilot if gpu else target.device}:{size.gpus}" if size.gpus else None,
        cpus=f"{size.cpus}+",
        memory=size.ram_gib and f"{size.ram_gib}+",
        use_spot=site.use_spot,
        disk_size=site.disk_gib,
        image_id=target.image and f"docker:{target.image.removeprefix('docker:').removeprefix('//')}",
    )
    task = without_empty(
        name=name,
        num_nodes=size.nodes,
        resources=resources,
        file_mounts={f"{HOME}/bundle": ".", **mounts},
        volumes={storage: volume} if volume else None,
        secrets=dict.fromkeys(target.secrets),
        setup="\n".join(["set -e", *setup, ""]) if runs_install(plan, files) else None,
        run="\n".join([*run, ""]),
    )
    return manifest("skypilot.yaml", plan, [task])


def _local_inputs(plan: Plan, inputs: Inputs) -> list[str]:
    """The relative paths to upload: inputs that are not in the bundle. An absolute path refers to the cluster."""
    paths = set()
    for name, source in plan.contract.pinned.items():
        if not isinstance(source, Source) or source.carried or source.repo or is_url(source.location):
            continue
        if not source.location.startswith(("/", "~")):
            paths.add(source.location)
            images = inputs.images.get(name, ()) if source.path else ()
            paths.update(os.path.relpath(image.parent, plan.contract.root) for image in images)
    return sorted(path for path in paths if not any(_contains(other, path) for other in paths - {path}))


def _contains(folder: str, path: str) -> bool:
    return Path(path).is_relative_to(folder) and ".." not in Path(path).relative_to(folder).parts
