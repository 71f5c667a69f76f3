"""Rules for a job that SkyPilot runs. They concern skypilot.yaml, so a job that has started does not apply them."""

import re
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.allocation import allocation
from expspec.plan.context import ValidationContext, check
from expspec.plan.local_inputs import uploads
from expspec.plan.rules.kubernetes import INPUTS_ARRIVE
from expspec.plan.rules.launch import LAUNCHER_APPLIES, SURVIVES
from expspec.plan.skypilot import Machines, machines_of

CLOUD_SUPPORTS = Rule(
    "cloud-supports-the-job",
    reason="SkyPilot's volumes exist only on Kubernetes and RunPod, and some clouds lack buckets, spot instances or "
    "multi-node clusters.",
    fix="Choose another cloud in `target.skypilot.infra`, or remove the setting.",
)
MACHINES_STOP = Rule(
    "machines-stop",
    reason="Machines that stay up after a job has finished, or was stopped as dead, are still billed.",
    fix="Keep the run in `target.skypilot.bucket` or `volume`, so that the machines can be deleted. Or set "
    "`target.skypilot.when_done: keep`, and run `sky down` yourself.",
)

_SITE = "target.skypilot"
_NETWORK_FOLDER = "`target.storage` to a network file system that `target.setup` mounts"
_MANY_UPLOADS = 200


@check
def skypilot_can_run_the_job(context: ValidationContext) -> Iterator[Finding]:
    if context.spec.target.launcher != "skypilot" or context.compiled_batch:
        return
    machines, nodes = machines_of(context.spec), allocation(context.spec).nodes
    if failures := list(_missing_features(machines, nodes)):
        yield from failures
        return
    target = context.spec.target
    if machines.site.bucket and target.storage and target.setup and not machines.volume:
        message = "The run is restored from the bucket before `target.setup` runs, which may mount `target.storage`."
        yield SURVIVES.fail(
            message, fix="Remove `bucket` or `target.storage`. Either keeps the run.", field=f"{_SITE}.bucket"
        )
    yield from _run_is_kept(machines)
    yield from _machines_stop(machines)
    yield from _uploads_work(context)


def _missing_features(machines: Machines, nodes: int) -> Iterator[Finding]:
    site, on_cloud = machines.site, f"On {machines.cloud}, SkyPilot"
    if nodes > 1 and not machines.has("nodes"):
        yield CLOUD_SUPPORTS.fail(f"{on_cloud} cannot start several nodes.", field=f"{_SITE}.infra")
    elif site.volume and not machines.has("volume"):
        other = _NETWORK_FOLDER if nodes > 1 else f"`{_SITE}.bucket`, or {_NETWORK_FOLDER}"
        message = f"{on_cloud} has no volumes. They exist only on Kubernetes and RunPod."
        yield CLOUD_SUPPORTS.fail(message, fix=f"Remove `volume`, and set {other}.", field=f"{_SITE}.volume")
    elif machines.volume and not machines.has("volume"):
        message = f"The nodes need a shared run folder. {on_cloud} has no volumes."
        yield CLOUD_SUPPORTS.fail(message, fix=f"Set {_NETWORK_FOLDER}.", field=f"{_SITE}.infra")
    if site.bucket and not machines.has("bucket"):
        yield CLOUD_SUPPORTS.fail(f"{on_cloud} cannot mount a bucket.", field=f"{_SITE}.bucket")
    if site.use_spot and not machines.has("spot"):
        yield CLOUD_SUPPORTS.fail(f"{on_cloud} has no spot instances.", field=f"{_SITE}.use_spot")
    if machines.is_managed and site.when_done not in (None, "down"):
        message = f"`when_done: {site.when_done}` has no effect: a managed spot job always deletes its machines."
        yield LAUNCHER_APPLIES.fail(message, fix="Remove it.", field=f"{_SITE}.when_done")
    elif site.when_done in ("stop", "down") and not machines.has(site.when_done):
        verb = "stop" if site.when_done == "stop" else "delete"
        what = "SkyPilot can stop spot instances only on gcp." if site.use_spot and verb == "stop" else None
        message = what or f"{on_cloud} cannot {verb} machines when a job ends."
        yield CLOUD_SUPPORTS.fail(message, field=f"{_SITE}.when_done")


def _run_is_kept(machines: Machines) -> Iterator[Finding]:
    site = machines.site
    fix = f"Set `{_SITE}.{'bucket' if machines.has('bucket') else 'volume'}`, or {_NETWORK_FOLDER}."
    if machines.volume and not site.volume:
        message = (
            f"The nodes need a shared run folder, so the task mounts a SkyPilot volume named `{machines.volume}`, "
            "which only Kubernetes can do."
        )
        yield SURVIVES.warn(message, fix=f"Set `{_SITE}.volume`, or {_NETWORK_FOLDER}.", field="target.launcher")
    elif not machines.is_persistent and site.when_done == "down":
        message = "The run is on the machine's own disk, and `when_done: down` would delete it when the job ends."
        yield SURVIVES.fail(message, fix=fix, field=f"{_SITE}.when_done")
    elif not machines.is_persistent and site.use_spot:
        message = "The run is on the spot instance's local disk. It is lost on preemption, and the job cannot recover."
        yield SURVIVES.warn(message, fix=fix, field=f"{_SITE}.use_spot")


def _machines_stop(machines: Machines) -> Iterator[Finding]:
    site = machines.site
    if machines.when_done == "keep" and site.when_done is None:
        what = "a spot instance" if site.use_spot else f"machines on {machines.cloud}"
        fix = MACHINES_STOP.fix
        if machines.is_persistent and machines.has("down"):
            fix = f"Set `{_SITE}.when_done: down` if `target.storage` outlives the machines, or else `keep`."
        message = f"SkyPilot cannot stop {what}, so the job leaves its machines running when it ends."
        yield MACHINES_STOP.warn(message, fix=fix, field=f"{_SITE}.{'use_spot' if site.use_spot else 'infra'}")
    elif machines.when_done == "stop" and machines.cloud is None:
        message = (
            "SkyPilot may choose a cloud that cannot stop the machines when the job ends, such as Lambda or RunPod."
        )
        fix = f"Name the cloud in `{_SITE}.infra`, or keep the run in `{_SITE}.bucket`."
        yield MACHINES_STOP.warn(message, fix=fix, field="target.launcher")


def _uploads_work(context: ValidationContext) -> Iterator[Finding]:
    found = uploads(context.contract, context.inputs)
    for path, real in found.items():
        # SkyPilot gives a shell the folder's name unquoted, and the file's name in whichever quotes Python picks.
        folder = path if real.is_dir() else path.rpartition("/")[0]
        if re.search(r"[^\w.,@%+=:/-]", folder) or re.search(r"[\x00-\x1f'\"`$\\]", path):
            message = f"SkyPilot cannot upload `{path}`, because it passes the name to a shell."
            fix = "Rename it, with only letters, digits, `.`, `_` and `-`."
            yield INPUTS_ARRIVE.fail(message, fix=fix, field="target.launcher")
            return
    if len(found) > _MANY_UPLOADS:
        message = f"The inputs hold links or ignored files, so SkyPilot must upload {len(found):,} paths one at a time."
        fix = "Put an empty `.skyignore` into each input's folder, and replace links by copies (`cp -RL`)."
        yield INPUTS_ARRIVE.warn(message, fix=fix, field="target.launcher")
