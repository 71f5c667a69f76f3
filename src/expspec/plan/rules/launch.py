"""Rules for target settings that the launcher would ignore, or that conflict with what it sets itself."""

import re
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.context import ValidationContext, check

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
