"""Rules for a job that Slurm runs."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.plan.allocation import save_seconds
from expspec.plan.context import ValidationContext, check
from expspec.plan.rules.launch import LAUNCHER_APPLIES, SURVIVES
from expspec.spec.site import seconds_of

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
