"""Rules for a Kubernetes Job. They concern kubernetes.yaml, so a job that has started does not apply them."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding, Table
from expspec.core.rules import Rule
from expspec.core.text import display_path
from expspec.plan.context import ValidationContext, check
from expspec.plan.local_inputs import is_relative, local_sources, relative_inputs
from expspec.plan.overlay import CONTAINER, STORAGE
from expspec.spec.kubernetes import Kubernetes
from expspec.spec.target import Target

JOB_ACCEPTED = Rule(
    "kubernetes-accepts-the-job",
    reason="The API server refuses malformed names, labels and values. The job also needs some fields of its pods, "
    "which an overlay may not change.",
    fix="Correct the setting in `target.kubernetes`.",
)
INPUTS_ARRIVE = Rule(
    "inputs-reach-the-job",
    reason="Local models and data are not in the bundle. A pod reads them from its volume, and SkyPilot uploads them.",
    fix="Keep the inputs below the spec's folder, or pin them on the Hub.",
)

_SITE = "target.kubernetes"
_DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_LABEL_VALUE = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"({_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_LABEL_VALUE}"
_LABEL_FORMAT = "at most 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end"
_RESERVED = {
    "pod.spec.restartPolicy": "The Job restarts the pods itself.",
    "pod.spec.hostname": "The pods find each other by this name.",
    "pod.spec.subdomain": "The pods find each other by this name.",
    "job.metadata.name": "The pods find each other by this name. Set the spec's `name`.",
    "job.metadata.namespace": f"Set `{_SITE}.namespace`.",
    "job.spec.completions": "Set `target.nodes`.",
    "job.spec.parallelism": "Set `target.nodes`.",
    "job.spec.completionMode": "Each pod needs its index.",
    "job.spec.template": f"Put it in `{_SITE}.pod`.",
}
_NEEDS_ROOT = re.compile(r"(?:^|[\s;&|(])(sudo|(?:apt|apt-get|yum|dnf|apk) (?:-\S+ )*(?:install|update|add))\b")


@check
def kubernetes_can_run_the_job(context: ValidationContext) -> Iterator[Finding | Table]:
    target = context.spec.target
    if target.launcher != "kubernetes" or context.compiled_batch:
        return
    site = target.kubernetes or Kubernetes()
    if site.namespace and not re.fullmatch(_DNS_LABEL, site.namespace):
        message = "A namespace has at most 63 lower-case letters, digits and `-`."
        yield JOB_ACCEPTED.fail(message, field=f"{_SITE}.namespace")
    yield from _labels(site.labels, f"{_SITE}.labels")
    yield from _labels(site.node_selector, f"{_SITE}.node_selector")
    yield from _overlays(site)
    if site.user and (command := next(filter(None, map(_NEEDS_ROOT.search, target.setup)), None)):
        message = f"`{command[1]}` needs root, and the pods run as user {site.user}."
        fix = f"Set `{_SITE}.user: 0` if the namespace allows root, or put the packages into `target.image`."
        yield JOB_ACCEPTED.warn(message, fix=fix, field="target.setup")
    yield from _local_inputs(context, target, site)


def _labels(labels: Mapping[str, Any], field: str) -> Iterator[Finding]:
    for key, value in labels.items():
        if not re.fullmatch(_LABEL_KEY, key):
            fix = f"Use {_LABEL_FORMAT}, after an optional `domain/`."
            yield JOB_ACCEPTED.fail(f"`{key}` is not a valid label name.", fix=fix, field=f"{field}.{key}")
        elif isinstance(value, str) and value and not re.fullmatch(_LABEL_VALUE, value):
            message = f"`{value}` is not a valid label value."
            yield JOB_ACCEPTED.fail(message, fix=f"Use {_LABEL_FORMAT}.", field=f"{field}.{key}")


def _overlays(site: Kubernetes) -> Iterator[Finding]:
    for path, value in _entries({"pod": site.pod, "job": site.job}):
        dotted, parts = ".".join(path), len(path)
        field = f"{_SITE}.{dotted}"
        is_text = path[-2:-1] in (("labels",), ("annotations",), ("nodeSelector",)) or path[-3::2] == ("env", "value")
        if parts == 2 and (path[1] not in ("metadata", "spec") or not isinstance(value, dict)):
            message = f"`{path[0]}` takes two mappings, `metadata` and `spec`."
            yield JOB_ACCEPTED.fail(message, fix="Put the setting inside one of them.", field=field)
        elif dotted in _RESERVED:
            yield JOB_ACCEPTED.fail(f"An overlay may not set `{path[-1]}`.", fix=_RESERVED[dotted], field=field)
        elif dotted == "pod.spec.containers":
            yield from _containers(value, field)
        elif path[-1] in ("labels", "nodeSelector") and isinstance(value, dict):
            yield from _labels(value, field)
        elif is_text and not isinstance(value, str | None):
            yield JOB_ACCEPTED.fail("Kubernetes takes only text here.", fix="Put the value in quotes.", field=field)


def _containers(containers: Any, field: str) -> Iterator[Finding]:
    fix = f"To change the job's container, write `containers: [{{name: {CONTAINER}, ...}}]`."
    if not (isinstance(containers, list) and containers and all(isinstance(item, dict) for item in containers)):
        yield JOB_ACCEPTED.fail("`containers` must be a list of containers.", fix=fix, field=field)
        return
    for index, container in enumerate(containers):
        if container.get("name") != CONTAINER and not (container.get("name") and container.get("image")):
            message = "This would add a second container, which needs a `name` and an `image`."
            yield JOB_ACCEPTED.fail(message, fix=fix, field=f"{field}.{index}")
        elif container["name"] == CONTAINER:
            for key in sorted(container.keys() & {"command", "args", "image"}):
                setting = "target.image" if key == "image" else "target.setup"
                message = f"An overlay may not set the `{key}` of the job's container."
                yield JOB_ACCEPTED.fail(message, fix=f"Use `{setting}`.", field=f"{field}.{index}.{key}")


def _entries(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every nested value, with its keys and indices."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, str(key)), item
        yield from _entries(item, (*path, str(key)))


def _local_inputs(context: ValidationContext, target: Target, site: Kubernetes) -> Iterator[Finding | Table]:
    storage = target.storage or STORAGE
    root = target.env.get("EXPSPEC_ROOT", storage)
    mounts = [storage, *(str(value) for path, value in _entries(site.pod) if path[-1] == "mountPath")]
    for name, source in local_sources(context.contract).items():
        in_pod = Path(os.path.normpath(os.path.join(root, source.location)))
        is_mounted = not source.location.startswith("~") and any(map(in_pod.is_relative_to, mounts))
        if not is_mounted and is_relative(source.location):
            message = f"In the pod, `{source.location}` is {in_pod}, which is outside the volume at {storage}."
            nested = storage + "/spec" * Path(source.location).parts.count("..")
            fix = f"Move it below the spec's folder, or set `EXPSPEC_ROOT: {nested}` in `target.env`."
            yield INPUTS_ARRIVE.warn(message, fix=fix, field=name)
        elif not (is_mounted or target.image or target.setup):
            message = f"In the pod, `{source.location}` is outside the volume at {storage}."
            fix = f"Use a relative path or one below {storage}, or mount it with `{_SITE}.pod`."
            yield INPUTS_ARRIVE.warn(message, fix=fix, field=name)
    if paths := relative_inputs(context.contract, context.inputs):
        rows = [(display_path(context.contract.local(path)), os.path.normpath(f"{root}/{path}")) for path in paths]
        yield Table(f"Copy to the volume `{site.volume}`", ("from", "to, in the pod"), rows)
