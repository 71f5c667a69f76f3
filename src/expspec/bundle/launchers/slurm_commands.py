"""Calling Slurm's commands, for the right cluster and without the settings of an allocation around this process."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping

from expspec.core.errors import ExpspecError

SUBMIT_VARIABLE = "EXPSPEC_SUBMIT"
"""Set to 1, it queues a new job even inside an allocation."""

# These say how to reach Slurm. The other SLURM_ variables of an allocation describe that allocation.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_SOCKET")
_OF_AN_ALLOCATION = re.compile(r"(SLURMD?|SRUN|PMIX?)_.*|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")


def call(*command: str, environment: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    if shutil.which(command[0]) is None:
        fix = "Launch from a login node of the cluster, or compile here and submit the bundle's job.sbatch there."
        raise ExpspecError(f"This machine has no `{command[0]}`.", fix=fix)
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )


def cluster_options(cluster: str | None) -> list[str]:
    """The options that address a cluster. The default cluster gets none, since `--clusters` needs slurmdbd."""
    if not cluster:
        return []
    default = re.search(r"^ClusterName\s*= (\S+)", call("scontrol", "show", "config").stdout, re.MULTILINE)
    return [] if default and default[1] == cluster else [f"--clusters={cluster}"]


def outside_allocation() -> dict[str, str]:
    """This process's environment, less what would make a new job take the present allocation for its own."""
    environment = {name: value for name, value in os.environ.items() if name != SUBMIT_VARIABLE}
    if job := environment.get("SLURM_JOB_ID"):
        for name, value in os.environ.items():
            is_jobs_scratch = name in ("TMPDIR", "TMP", "TEMP", "XDG_RUNTIME_DIR") and job in re.findall(r"\d+", value)
            if is_jobs_scratch or (_OF_AN_ALLOCATION.fullmatch(name) and name not in _CLIENT_VARIABLES):
                del environment[name]
    return environment
