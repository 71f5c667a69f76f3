"""Rules for target settings that the launcher would ignore, or that conflict with what it sets itself."""

import re
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.allocation import allocation, save_seconds
from expspec.plan.context import ValidationContext, check
from expspec.spec.site import Skypilot, seconds_of

LAUNCHER_APPLIES = Rule(
    "launcher-settings-apply",
    reason="A setting for another launcher has no effect. A target file that omits `launcher` would train on the "
    "login node.",
    fix="Set `target.launcher`, or remove the setting; `null` removes an inherited one.",
)
SURVIVES = Rule(
    "run-survives-interruption",
    reason="A job that is preempted or reaches its time limit can resume only from a checkpoint on persistent storage.",
    fix="Set `train.save_every`, and keep the run on shared storage.",
)

_SCHEDULERS = ("slurm", "kubernetes", "skypilot")
_ONLY_FOR: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in _SCHEDULERS},
    **dict.fromkeys(("image", "cpus_per_node", "ram_gib"), _SCHEDULERS),
    "storage": ("kubernetes", "skypilot"),
}
_OPTIONS_WITH_FIELDS = {
    **{name: f"target.slurm.{name}" for name in ("partition", "account", "qos", "time", "gres")},
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task", "ntasks", "ntasks-per-node"), "target.devices_per_node"),
    "nodes": "target.nodes",
    "cpus-per-task": "target.cpus_per_node",
    "mem": "target.ram_gib",
    "signal": "target.slurm.save_seconds",
    "export": "target.env",
}
_RESERVED_OPTIONS = ("array", "error", "open-mode", "output", "wait", "wrap")
_RESERVED_VARIABLES = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|SLURM_JOB\w*|EXPSPEC_(NODE_RANK|VERIFY)|BASH\w*|IFS|PWD|E?UID|PPID"
    r"|(?!\w+_proxy$)[a-z_]+"
)


@check
def launcher_settings_apply(context: ValidationContext) -> Iterator[Finding]:
    target = context.spec.target
    for name, launchers in _ONLY_FOR.items():
        if getattr(target, name) is not None and target.launcher not in launchers:
            message = f"`{name}` has no effect with `launcher: {target.launcher}`."
            yield LAUNCHER_APPLIES.fail(message, field=f"target.{name}")
    for name, value in target.env.items():
        field = f"target.env.{name}"
        if _RESERVED_VARIABLES.fullmatch(name):
            message = f"`{name}` is a reserved environment variable."
            yield LAUNCHER_APPLIES.fail(message, fix="Remove it, or choose another upper-case name.", field=field)
        elif re.search(r"^~|\$[{A-Z]", value):
            fix = "Write the value in full, or export the variable in `target.setup`, which runs in a shell."
            yield LAUNCHER_APPLIES.warn(f"The value of `{name}` is not expanded.", fix=fix, field=field)


@check
def slurm_settings_apply(context: ValidationContext) -> Iterator[Finding]:
    target = context.spec.target
    if (slurm := target.slurm) is None:
        return
    for option in slurm.options:
        field = f"target.slurm.options.{option}"
        if spec_field := _OPTIONS_WITH_FIELDS.get(option):
            yield LAUNCHER_APPLIES.fail(
                f"`{option}` would override `{spec_field}`.", fix=f"Use `{spec_field}`.", field=field
            )
        elif option in _RESERVED_OPTIONS:
            yield LAUNCHER_APPLIES.fail(f"The launcher sets `{option}` itself.", fix="Remove it.", field=field)
    if target.image is None and (slurm.mounts or slurm.container != "apptainer"):
        message = "`container` and `mounts` have no effect without `target.image`."
        yield LAUNCHER_APPLIES.fail(message, fix="Name the image, or remove them.", field="target.slurm")
    if slurm.time and 0 < seconds_of(slurm.time) <= save_seconds(slurm):
        message = f"The job would save and stop as soon as it starts: its time limit is {slurm.time}."
        fix = "Raise `time`, or lower `save_seconds`."
        yield SURVIVES.fail(message, fix=fix, field="target.slurm.save_seconds")


@check
def skypilot_keeps_the_run(context: ValidationContext) -> Iterator[Finding]:
    spec, target = context.spec, context.spec.target
    if target.launcher != "skypilot":
        return
    site = target.skypilot or Skypilot()
    fix = "Set `target.skypilot.volume`, or `target.storage` to a folder that `target.setup` mounts."
    if site.volume is None and target.storage is None and allocation(spec).nodes > 1:
        message = "The nodes need a shared run folder, so the task mounts a SkyPilot volume named `expspec`."
        yield SURVIVES.warn(message, fix=fix, field="target.launcher")
    elif site.volume is None and target.storage is None and site.use_spot:
        message = "The run is on the spot instance's local disk, and is lost with it."
        yield SURVIVES.warn(message, fix=fix, field="target.skypilot.use_spot")
    if site.use_spot and not spec.train.save_every:
        message = "A spot instance can be preempted without notice, and the run saves no checkpoint."
        yield SURVIVES.warn(message, fix="Set `train.save_every`.", field="target.skypilot.use_spot")
