"""Rules for a job that SkyPilot runs."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.plan.allocation import allocation
from expspec.plan.context import ValidationContext, check
from expspec.plan.rules.launch import SURVIVES
from expspec.spec.skypilot import Skypilot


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
