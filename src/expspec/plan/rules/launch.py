"""Rules for target settings that the launcher would ignore, or that conflict with what it sets itself."""

import re
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.allocation import checkpoint_minutes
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
    fix="Set `train.save_every` or `target.checkpoint_minutes`, and keep the run on shared storage.",
)
TRACKER_SIGNS_IN = Rule(
    "tracker-has-credentials",
    reason="A pod or a cloud machine has neither your shell's variables nor your `wandb login`, so W&B ends the job "
    "as training begins.",
    fix="Add WANDB_API_KEY to `target.secrets`, or set `WANDB_MODE: offline` in `target.env`.",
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


@check
def scheduled_job_saves(context: ValidationContext) -> Iterator[Finding]:
    spec = context.spec
    if spec.target.launcher in _SCHEDULERS and not (spec.train.save_every or checkpoint_minutes(spec)):
        message = "The run saves no checkpoint, so after a preemption or a lost node it starts again from step 0."
        field = "trl.save_only_model" if spec.target.checkpoint_minutes is None else "target.checkpoint_minutes"
        yield SURVIVES.warn(message, fix=f"Remove `{field}`.", field=field)


@check
def tracker_has_credentials(context: ValidationContext) -> Iterator[Finding]:
    target = context.spec.target
    if "wandb" not in context.spec.logging.report_to or target.launcher not in ("kubernetes", "skypilot"):
        return
    is_offline = target.env.get("WANDB_MODE", "offline" if target.offline else "") in ("offline", "dryrun", "disabled")
    has_key = not {"WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC"}.isdisjoint([*target.secrets, *target.env])
    if not (is_offline or has_key or any("wandb" in command.lower() for command in target.setup)):
        yield TRACKER_SIGNS_IN.warn("The job logs to W&B, and is given no API key.", field="logging.report_to")
