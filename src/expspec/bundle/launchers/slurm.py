"""The #SBATCH lines of a job."""

import re
from collections.abc import Mapping

from expspec.bundle.templating import slug
from expspec.plan.allocation import allocation, save_seconds
from expspec.plan.hardware.gpus import gpu_of
from expspec.spec.model import Spec
from expspec.spec.site import Slurm


def sbatch_lines(spec: Spec, more: Mapping[str, object] | None = None) -> list[str]:
    """The lines that ask for a spec's allocation. `more` adds or replaces options, such as `array` or `job-name`.

    A script with these lines can hand over to any bundle of that size: `exec bash BUNDLE/job.sbatch RUN_DIR`.
    """
    slurm, size, gpu = spec.target.slurm or Slurm(), allocation(spec), gpu_of(spec)
    gres = slurm.gres or (f"gpu:{gpu.slurm}" if gpu else "gpu")
    asked: dict[str, object] = {
        "job-name": slug(spec.name),
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time,
        "nodes": size.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": size.cpus,
        "gres": f"{gres}:{size.gpus}" if size.gpus else None,
        "mem": f"{size.ram_gib}G" if size.ram_gib else None,
        "signal": f"B:USR1@{save_seconds(slurm)}",
        "open-mode": "append",
    }
    options = {name: value for name, value in asked.items() if value is not None}
    options |= {"requeue": None, **slurm.options, **(more or {})}
    return [f"#SBATCH --{name}" + ("" if value is None else f"={_quoted(value)}") for name, value in options.items()]


def _quoted(value: object) -> str:
    """sbatch reads these lines itself: it knows quotes and backslashes, and expands nothing."""
    text = " ".join(str(value).splitlines())
    return text if re.fullmatch(r"[\w@%+=:,./-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
