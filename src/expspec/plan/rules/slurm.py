"""Rules for a job that Slurm runs."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.models.layout import UnknownArchitecture
from expspec.plan.allocation import allocation, save_seconds
from expspec.plan.context import ValidationContext, check
from expspec.plan.hardware.memory import gib
from expspec.plan.hardware.workload import models_of
from expspec.plan.rules.launch import LAUNCHER_APPLIES, SURVIVES
from expspec.spec.pins import Source
from expspec.spec.site import seconds_of
from expspec.spec.slurm import Slurm

MEMORY_REQUESTED = Rule(
    "slurm-memory-requested",
    reason="A job that requests no memory gets the cluster's default, often 1 or 2 GiB for each CPU. Slurm kills it "
    "once it uses more.",
    fix="Set `target.ram_gib`.",
)
CONTAINER_HAS_INPUTS = Rule(
    "container-has-inputs",
    reason="A container sees only the folders mounted in it, and a node without internet cannot pull an image.",
    fix="Add the folder to `target.slurm.mounts`.",
)

_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task")
_OPTIONS_WITH_FIELDS = {
    **{name: f"target.slurm.{name}" for name in ("partition", "account", "qos", "time")},
    **dict.fromkeys(("ntasks", "ntasks-per-node"), "target.devices_per_node"),
    "nodes": "target.nodes",
    "cpus-per-task": "target.cpus_per_node",
    "mem": "target.ram_gib",
    "signal": "target.slurm.save_seconds",
    "export": "target.env",
}
_RESERVED_OPTIONS = ("array", "error", "open-mode", "output", "wait", "wrap")
_SRUN_OPTIONS_WITH_FIELDS = {
    **{name: _OPTIONS_WITH_FIELDS[name] for name in ("nodes", "ntasks", "ntasks-per-node", "export")},
    "container-image": "target.image",
    "container-mounts": "target.slurm.mounts",
}
_RESERVED_SRUN_OPTIONS = (
    *("container-name", "error", "exclusive", "kill-on-bad-exit", "label", "nodelist", "output", "overlap", "pty"),
    "wait",
)
_MEMORY_OPTIONS = ("mem-per-cpu", "mem-per-gpu")
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "EXPSPEC_CACHE", "XDG_CACHE_HOME")
_SMALL_DEFAULT_BYTES_PER_CPU = 2 << 30


@check
def slurm_settings_apply(context: ValidationContext) -> Iterator[Finding]:
    target = context.spec.target
    if (slurm := target.slurm) is None:
        return
    with_fields = _OPTIONS_WITH_FIELDS | dict.fromkeys(_MEMORY_OPTIONS if target.ram_gib else (), "target.ram_gib")
    yield from _conflicts("options", slurm, with_fields, _RESERVED_OPTIONS)
    yield from _conflicts("srun_options", slurm, _SRUN_OPTIONS_WITH_FIELDS, _RESERVED_SRUN_OPTIONS)
    yield from _gpu_request(slurm)
    if target.image is None and (slurm.mounts or slurm.container != "apptainer"):
        message = "`container` and `mounts` have no effect without `target.image`."
        yield LAUNCHER_APPLIES.fail(message, fix="Name the image, or remove them.", field="target.slurm")
    if odd := next((folder for folder in slurm.mounts if re.search("[,:]", folder)), None):
        fix = "Give one folder in each item. It is mounted at its own path."
        yield LAUNCHER_APPLIES.fail(f"The mount {odd} has a comma or a colon.", fix=fix, field="target.slurm.mounts")
    if slurm.time and 0 < seconds_of(slurm.time) <= save_seconds(slurm):
        message = f"The job would save and stop as soon as it starts: its time limit is {slurm.time}."
        fix = "Raise `time`, or lower `save_seconds`."
        yield SURVIVES.fail(message, fix=fix, field="target.slurm.save_seconds")


def _conflicts(name: str, slurm: Slurm, with_fields: dict[str, str], reserved: tuple[str, ...]) -> Iterator[Finding]:
    for option in getattr(slurm, name):
        field = f"target.slurm.{name}.{option}"
        if spec_field := with_fields.get(option):
            message = f"`{option}` would override `{spec_field}`."
            yield LAUNCHER_APPLIES.fail(message, fix=f"Use `{spec_field}`.", field=field)
        elif option in reserved:
            yield LAUNCHER_APPLIES.fail(f"The launcher sets `{option}` itself.", fix="Remove it.", field=field)


def _gpu_request(slurm: Slurm) -> Iterator[Finding]:
    """With `gpu_flag: none`, `options` may request the GPUs. Otherwise they would be requested twice."""
    if slurm.gpu_flag == "none":
        if slurm.gres:
            message = "`gres` has no effect with `gpu_flag: none`."
            yield LAUNCHER_APPLIES.fail(message, fix="Remove one of them.", field="target.slurm.gres")
        return
    for option, value in slurm.options.items():
        if option in _GPU_OPTIONS or (option == "gres" and (slurm.gpu_flag == "gres" or "gpu" in (value or ""))):
            message = f"`{option}` would override the request for `target.devices_per_node` GPUs."
            fix = "Choose its form with `gpu_flag` and `gres`, or set `gpu_flag: none` to write it yourself."
            yield LAUNCHER_APPLIES.fail(message, fix=fix, field=f"target.slurm.options.{option}")
    if slurm.gpu_flag == "gpus-per-node" and slurm.gres and not re.fullmatch(r"gpu(:[^:,]+)?", slurm.gres):
        message = "With `gpu_flag: gpus-per-node`, `gres` must be `gpu` or `gpu:TYPE`."
        fix = "Request any other resource as `options: {gres: ...}`."
        yield LAUNCHER_APPLIES.fail(message, fix=fix, field="target.slurm.gres")


@check
def slurm_memory_requested(context: ValidationContext) -> Iterator[Finding]:
    """Warn only if the model's 16-bit weights would fill a small default. They pass through memory as they load."""
    target = context.spec.target
    slurm = target.slurm or Slurm()
    if target.launcher != "slurm" or target.ram_gib or slurm.gpu_flag == "none" or "model" not in context.inputs.models:
        return
    if not slurm.options.keys().isdisjoint([*_MEMORY_OPTIONS, "exclusive"]):
        return
    try:
        weights = 2 * models_of(context.inputs).trained.elements
    except UnknownArchitecture:
        return
    if weights * target.devices_per_node > _SMALL_DEFAULT_BYTES_PER_CPU * (cpus := allocation(context.spec).cpus):
        message = (
            f"The job requests no memory, so it gets the cluster's default for {pluralize(cpus, 'CPU')}. Each rank "
            f"loads {gib(weights)} of weights."
        )
        yield MEMORY_REQUESTED.warn(message, field="target.launcher")


@check
def container_has_inputs(context: ValidationContext) -> Iterator[Finding]:
    target = context.spec.target
    if target.launcher != "slurm" or target.image is None:
        return
    slurm = target.slurm or Slurm()
    is_pyxis = slurm.container == "pyxis"
    is_file = target.image.startswith(("/", "./", "../")) if is_pyxis else "://" not in target.image
    if target.offline and not is_file:
        tool = "enroot import" if is_pyxis else f"{slurm.container} pull"
        fix = f"Run `{tool}` on a login node, and set `target.image` to the absolute path of the file."
        message = f"The target is `offline`, and {target.image} must be pulled from a registry."
        yield CONTAINER_HAS_INPUTS.warn(message, fix=fix, field="target.image")
    paths = {f"target.env.{name}": target.env[name] for name in _CACHES if name in target.env}
    sources = {field: pinned for field, pinned in context.contract.pinned.items() if isinstance(pinned, Source)}
    paths |= {f"{field}.path": source.path for field, source in sources.items() if source.path and not source.carried}
    mounted = [*slurm.mounts, *([] if is_pyxis else [str(Path.home())])]
    for field, path in paths.items():
        if path.startswith("/") and not any(PurePosixPath(path).is_relative_to(folder) for folder in mounted):
            message = f"{path} is outside `target.slurm.mounts`, so the container sees it only if the site mounts it."
            yield CONTAINER_HAS_INPUTS.warn(message, field=field)
