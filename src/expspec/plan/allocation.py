"""The resources that a job requests. Every node gets the same, since schedulers handle mixed sizes poorly."""

from dataclasses import dataclass

from expspec.plan.vllm import server_devices, server_has_own_node
from expspec.spec.model import Spec
from expspec.spec.site import seconds_of
from expspec.spec.slurm import Slurm

CPUS_PER_GPU = 4
SAVE_SECONDS = 600
CHECKPOINT_MINUTES = 30
PREFETCH = "The target is `offline`. Run `expspec prefetch` on a machine that shares the job's caches."


@dataclass(frozen=True)
class Allocation:
    """A job's resources, a vLLM server's included. All but `nodes` are per node."""

    nodes: int
    gpus: int
    cpus: int
    ram_gib: int | None


def allocation(spec: Spec) -> Allocation:
    target, server_node = spec.target, server_has_own_node(spec)
    devices = (target.devices_per_node, server_devices(spec))
    gpus = 0 if target.device == "cpu" else max(devices) if server_node else sum(devices)
    cpus = target.cpus_per_node or CPUS_PER_GPU * gpus or target.devices_per_node
    return Allocation(target.nodes + server_node, gpus, cpus, target.ram_gib)


def save_seconds(slurm: Slurm) -> int:
    """How many seconds before its time limit a job is told to save a checkpoint."""
    limit = seconds_of(slurm.time) if slurm.time else 0
    return slurm.save_seconds or min(SAVE_SECONDS, limit // 5) or SAVE_SECONDS


def checkpoint_minutes(spec: Spec, *, in_slurm_job: bool = False) -> float:
    """The minutes between the checkpoints that are saved by time, or 0 if there are none.

    `in_slurm_job` puts a spec with `launcher: local` under a scheduler too, as a study's job array does.
    """
    if spec.target.checkpoint_minutes is not None:
        return spec.target.checkpoint_minutes
    is_scheduled = in_slurm_job or spec.target.launcher != "local"
    return CHECKPOINT_MINUTES if is_scheduled and not (spec.train.save_every or spec.trl.get("save_only_model")) else 0


def has_own_python(spec: Spec) -> bool:
    """Whether the target sets up the job's Python and variables, so that the launching shell's do not apply."""
    target = spec.target
    return bool(target.setup or target.image or (target.slurm and target.slurm.modules))
