"""`launcher: kubernetes`: an Indexed Job, a headless Service for the rendezvous, and the bundle as a ConfigMap."""

import base64
import lzma
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expspec.bundle.launchers.base import Launcher
from expspec.bundle.launchers.manifests import STORAGE, job_name, manifest, runs_install, without_empty
from expspec.bundle.launchers.scripts import render_script
from expspec.bundle.storage import with_plan
from expspec.bundle.wheel import WHEEL, uncompressed
from expspec.core.errors import ExpspecError
from expspec.plan.allocation import SAVE_SECONDS, allocation
from expspec.plan.plan import Plan
from expspec.sources.inputs import Inputs
from expspec.spec.kubernetes import Kubernetes
from expspec.spec.model import Spec

IMAGE = "python:3.11"
CONFIG_MAP_BYTES = 1 << 20
RESTARTS_PER_NODE = 6
_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"

_DECOMPRESS = (
    "import lzma, pathlib, sys; wheel = pathlib.Path(sys.argv[1]); packed = wheel.read_bytes(); wheel.unlink(); "
    "wheel.write_bytes(lzma.decompress(packed))"
)


class KubernetesLauncher(Launcher):
    editable_files = ("kubernetes.yaml",)
    starts_without_expspec = True

    def files(self, plan: Plan, common: Mapping[str, bytes], inputs: Inputs, folder: Path) -> dict[str, bytes]:
        script = render_script("launch.sh", plan, how_to_start=self.how_to_start(plan.spec), restarts_nodes=True)
        wheel = {WHEEL: uncompressed(common[WHEEL])} if WHEEL in common else {}
        bundle = with_plan(plan, plan.contract.root, {**common, **wheel, "launch.sh": script})
        if wheel:  # as it is, the wheel alone would fill the ConfigMap
            bundle[WHEEL] = lzma.compress(bundle[WHEEL])
        return {"launch.sh": script, "kubernetes.yaml": _manifest(plan, bundle)}

    def how_to_start(self, spec: Spec) -> str:
        return "To start it on Kubernetes, run `kubectl create -f kubernetes.yaml` in the bundle."


def _manifest(plan: Plan, files: Mapping[str, bytes]) -> bytes:
    site, name, nodes = plan.spec.target.kubernetes or Kubernetes(), job_name(plan), allocation(plan.spec).nodes
    labels = {"app.kubernetes.io/managed-by": "expspec", **site.labels}
    metadata = without_empty(name=name, namespace=site.namespace, labels=labels)
    keys = {path: f"file-{number}" for number, path in enumerate(sorted(files), 1)}
    job = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        "backoffLimit": RESTARTS_PER_NODE * nodes,
        "podReplacementPolicy": "Failed",
        # Exit codes 1 and 2 are final. An evicted pod is restarted, as is one that saved and stopped because of it.
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1, 2]}},
            ]
        },
        "template": {"metadata": {"labels": labels}, "spec": _pod(plan, site, keys, runs_install(plan, files))},
    }
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": name}}
    documents = [
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job},
        *([{"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}] if nodes > 1 else []),
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": True, **_contents(files, keys)},
    ]
    return manifest("kubernetes.yaml", plan, documents)


def _pod(plan: Plan, site: Kubernetes, keys: Mapping[str, str], install: bool) -> dict[str, Any]:
    target, name, size = plan.spec.target, job_name(plan), allocation(plan.spec)
    storage = target.storage or STORAGE
    script = [
        "set -eu",
        "mkdir -p /tmp/bundle",
        "cp -RL /bundle/* /tmp/bundle",
        *([f'"${{EXPSPEC_PYTHON:-python3}}" -c "{_DECOMPRESS}" /tmp/bundle/{WHEEL}'] if WHEEL in keys else []),
        *(["bash /tmp/bundle/install.sh"] if install else []),
        f'exec bash /tmp/bundle/launch.sh "$EXPSPEC_ROOT/runs/{name}" --resume',
    ]
    values = {
        "EXPSPEC_ROOT": storage,
        "EXPSPEC_CACHE": f"{storage}/cache/expspec",
        "HF_HOME": f"{storage}/cache/huggingface",
        **({"EXPSPEC_MAIN_HOST": f"{name}-0.{name}"} if size.nodes > 1 else {}),
    }
    environment = [
        {"name": "EXPSPEC_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": _INDEX}}},
        # Kubernetes expands $(NAME) in a value, and reads $$ as $.
        *({"name": key, "value": value.replace("$", "$$")} for key, value in values.items()),
        *({"name": k, "valueFrom": {"secretKeyRef": {"name": site.secrets_from, "key": k}}} for k in target.secrets),
    ]
    container = {
        "name": "train",
        "image": target.image or IMAGE,
        "command": ["bash", "-c", "\n".join(script) + "\n"],
        "env": environment,
        "resources": without_empty(
            requests=without_empty(cpu=str(size.cpus), memory=size.ram_gib and f"{size.ram_gib}Gi"),
            limits={"nvidia.com/gpu": str(size.gpus)} if size.gpus else None,
        ),
        "volumeMounts": [
            {"name": "bundle", "mountPath": "/bundle"},
            {"name": "storage", "mountPath": storage},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ],
    }
    items = [{"key": key, "path": path} for path, key in keys.items()]
    return without_empty(
        restartPolicy="Never",
        subdomain=name if size.nodes > 1 else None,
        terminationGracePeriodSeconds=SAVE_SECONDS,
        serviceAccountName=site.service_account,
        nodeSelector=site.node_selector,
        tolerations=[{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}] if size.gpus else None,
        containers=[container],
        volumes=[
            {"name": "bundle", "configMap": {"name": name, "items": items}},
            {"name": "storage", "persistentVolumeClaim": {"claimName": site.volume}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
        ],
    )


def _contents(files: Mapping[str, bytes], keys: Mapping[str, str]) -> dict[str, Any]:
    if (size := sum(map(len, files.values()))) > CONFIG_MAP_BYTES:
        message = f"The bundle has {size:,} bytes, and a Kubernetes ConfigMap is limited to 1 MiB."
        raise ExpspecError(
            message, fix="Move large files out of `code.paths`, or set `target.install` instead of passing `--wheel`."
        )
    texts, binaries = {}, {}
    for path, key in keys.items():
        try:
            texts[key] = files[path].decode()
        except UnicodeError:
            binaries[key] = base64.b64encode(files[path]).decode()
    return without_empty(data=texts, binaryData=binaries)
