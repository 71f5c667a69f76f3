"""`launcher: kubernetes`: an Indexed Job, a headless Service for the rendezvous, and the bundle as ConfigMaps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from expspec.bundle.launchers.base import Launcher
from expspec.bundle.launchers.config_maps import PART, ConfigMap, config_maps
from expspec.bundle.launchers.manifests import job_name, job_variables, launch_script, manifest, without_empty
from expspec.bundle.launchers.scripts import render_script
from expspec.bundle.storage import with_plan
from expspec.plan.allocation import SAVE_SECONDS, Allocation, allocation
from expspec.plan.hardware.gpus import gpu_of
from expspec.plan.overlay import CONTAINER, STORAGE, overlaid
from expspec.plan.plan import Plan
from expspec.plan.retries import NETWORK_ERROR
from expspec.sources.inputs import Inputs
from expspec.spec.kubernetes import Kubernetes
from expspec.spec.model import Spec

IMAGE = "python:3.11"
RESTARTS_PER_NODE = 6
PAUSED = 76
"""The exit code of a pod that stopped because it, or another pod of the Job, was told to."""
_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


class KubernetesLauncher(Launcher):
    editable_files = ("kubernetes.yaml",)
    starts_without_expspec = True

    def files(self, plan: Plan, common: Mapping[str, bytes], inputs: Inputs, folder: Path) -> dict[str, bytes]:
        script = launch_script(plan, self.how_to_start(plan.spec), restarts_nodes=True)
        bundle = with_plan(plan, plan.contract.root, {**common, "launch.sh": script})
        return {"launch.sh": script, "kubernetes.yaml": _manifest(plan, bundle)}

    def how_to_start(self, spec: Spec) -> str:
        return "To start it on Kubernetes, run `kubectl apply -f kubernetes.yaml` in the bundle."


def _manifest(plan: Plan, files: Mapping[str, bytes]) -> bytes:
    site, name, nodes = plan.spec.target.kubernetes or Kubernetes(), job_name(plan), allocation(plan.spec).nodes
    labels = {"app.kubernetes.io/managed-by": "expspec", "expspec/job": name, **site.labels}
    metadata = without_empty(name=name, namespace=site.namespace, labels=labels)
    maps = config_maps(name, files)
    pod = {"metadata": {"labels": labels}, "spec": _pod(plan, site, maps, job_variables(plan, files))}
    job = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        "backoffLimit": RESTARTS_PER_NODE * nodes,
        "podReplacementPolicy": "Failed",
        # A verdict is final. Evictions are free, and any other end, such as a network error, counts against the limit.
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {"action": "Ignore", "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": [PAUSED]}},
                {
                    "action": "FailJob",
                    "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": [1, 2, 3]},
                },
            ]
        },
        "template": overlaid(pod, site.pod),
    }
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": name}}
    documents = [
        overlaid({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job}, site.job),
        *([{"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}] if nodes > 1 else []),
        *(config_map.document(metadata) for config_map in maps),
    ]
    kubectl = f"kubectl -n {site.namespace}" if site.namespace else "kubectl"
    return manifest("kubernetes.yaml", plan, documents, kubectl=kubectl, ram_gib=plan.spec.target.ram_gib)


def _pod(plan: Plan, site: Kubernetes, maps: Sequence[ConfigMap], variables: Mapping[str, str]) -> dict[str, Any]:
    target, name, size = plan.spec.target, job_name(plan), allocation(plan.spec)
    storage = target.storage or STORAGE
    script = render_script("kubernetes_pod.sh", plan, name=name, part=PART, paused=PAUSED, retry=NETWORK_ERROR)
    values = {
        "EXPSPEC_ROOT": storage,
        "EXPSPEC_CACHE": f"{storage}/cache/expspec",
        "HF_HOME": f"{storage}/cache/huggingface",
        "PIP_CACHE_DIR": f"{storage}/cache/pip",
        # A pod sees all of its node's cores, and threads beyond the CPU limit are only throttled.
        "OMP_NUM_THREADS": str(max(1, size.cpus // (size.gpus or target.devices_per_node))),
        **variables,
        **({"EXPSPEC_MAIN_HOST": f"{name}-0.{name}"} if size.nodes > 1 else {}),
    }
    environment = [
        {"name": "EXPSPEC_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": _INDEX}}},
        # Kubernetes expands $(NAME) in a value, and reads $$ as $.
        *({"name": key, "value": value.replace("$", "$$")} for key, value in values.items()),
        *({"name": k, "valueFrom": {"secretKeyRef": {"name": site.secrets_from, "key": k}}} for k in target.secrets),
    ]
    unprivileged = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container = without_empty(
        name=CONTAINER,
        image=target.image or IMAGE,
        command=["bash", "-c", script.decode()],
        env=environment,
        resources=_resources(size, _gpu_resource(plan.spec)),
        securityContext=unprivileged if site.user else None,
        volumeMounts=[
            {"name": "bundle", "mountPath": "/bundle"},
            {"name": "storage", "mountPath": storage},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ],
    )
    return without_empty(
        restartPolicy="Never",
        subdomain=name if size.nodes > 1 else None,
        terminationGracePeriodSeconds=site.save_seconds or SAVE_SECONDS,
        enableServiceLinks=False,  # a Service named `vllm` would set VLLM_PORT to an address
        serviceAccountName=site.service_account,
        securityContext=_restricted(site.user) if site.user else None,
        nodeSelector=site.node_selector,
        tolerations=[{"key": _gpu_resource(plan.spec), "operator": "Exists", "effect": "NoSchedule"}]
        if size.gpus
        else None,
        containers=[container],
        volumes=[
            {"name": "bundle", "projected": {"sources": [config_map.projection() for config_map in maps]}},
            {"name": "storage", "persistentVolumeClaim": {"claimName": site.volume}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
        ],
    )


def _gpu_resource(spec: Spec) -> str:
    return "amd.com/gpu" if (gpu := gpu_of(spec)) and gpu.is_amd else "nvidia.com/gpu"


def _resources(size: Allocation, gpu: str) -> dict[str, Any]:
    """Limits equal to the requests: a quota needs them, and a LimitRange would otherwise set smaller ones."""
    requests = without_empty(cpu=str(size.cpus), memory=size.ram_gib and f"{size.ram_gib}Gi")
    return {"requests": requests, "limits": requests | ({gpu: str(size.gpus)} if size.gpus else {})}


def _restricted(user: int) -> dict[str, Any]:
    """The pod's part of the `restricted` Pod Security Standard, and a group that may write to the volume."""
    return {
        "runAsNonRoot": True,
        "runAsUser": user,
        "runAsGroup": user,
        "fsGroup": user,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    }
