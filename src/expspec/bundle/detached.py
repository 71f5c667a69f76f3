"""`expspec run --detach`: queueing a job without following it."""

from expspec.bundle.run import Launch
from expspec.core.errors import ExpspecError
from expspec.core.findings import Report
from expspec.core.text import display_path
from expspec.spec.model import Spec


def require_detachable(spec: Spec) -> None:
    if spec.target.launcher != "slurm":
        message = f"`--detach` needs a queue, and the target has `launcher: {spec.target.launcher}`."
        raise ExpspecError(message, fix="Leave out `--detach`, or set `target.launcher: slurm`.")


def submitted(launch: Launch) -> Report | None:
    """The report of a job that is left to the scheduler. None if the run had finished, and can be verified."""
    if launch.job is None:
        return None
    summary = (
        f"Submitted, and not yet verified: {launch.job.name} has {display_path(launch.run_dir)}. `expspec ls` shows "
        "its progress, and `expspec run` with `--resume` follows it to its verdict."
    )
    return Report([], summary, digest=launch.contract.digest, details={"job": launch.job.id})
