"""`launcher: slurm`: job.sbatch, and a launch.sh that submits it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from expspec.bundle.launchers.base import Job, Launcher
from expspec.bundle.launchers.local import LocalJob
from expspec.bundle.launchers.scripts import render_script
from expspec.bundle.launchers.slurm_client import SlurmJob
from expspec.bundle.templating import slug
from expspec.plan.allocation import allocation, save_seconds
from expspec.plan.hardware.gpus import gpu_of
from expspec.plan.plan import Plan
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec
from expspec.spec.slurm import Slurm


class SlurmLauncher(Launcher):
    editable_files = ("job.sbatch",)

    def files(self, plan: Plan, common: Mapping[str, bytes], inputs: Inputs, folder: Path) -> dict[str, bytes]:
        return {
            "launch.sh": render_script("submit.sh", plan),
            "job.sbatch": render_script("job.sbatch", plan, sbatch=sbatch_lines(plan.spec)),
        }

    def how_to_start(self, spec: Spec) -> None:
        return None

    def submit(self, spec: Spec, run_dir: Path, resume: bool, variables: Mapping[str, str]) -> Job:
        if "SLURM_JOB_ID" in os.environ:  # inside an allocation, launch.sh runs the job there
            return LocalJob(spec, run_dir, resume, variables, dies_with_parent=False)
        return SlurmJob.submit(spec, run_dir, resume, variables)

    def active_job(self, run_dir: Path) -> Job | None:
        return SlurmJob.active_in(run_dir)


def sbatch_lines(spec: Spec, more: Mapping[str, object] | None = None) -> list[str]:
    """The #SBATCH lines that request a spec's resources. `more` adds or replaces options, such as `array`.

    A script with these lines can run any bundle of that size: `exec bash BUNDLE/job.sbatch RUN_DIR`.
    """
    slurm, size, gpu = spec.target.slurm or Slurm(), allocation(spec), gpu_of(spec)
    gres = slurm.gres or (f"gpu:{gpu.slurm}" if gpu else "gpu")
    requested: dict[str, object] = {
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
    options = {name: value for name, value in requested.items() if value is not None}
    options |= {"requeue": None, **slurm.options, **(more or {})}
    return [f"#SBATCH --{name}" + ("" if value is None else f"={_quoted(value)}") for name, value in options.items()]


def _quoted(value: object) -> str:
    """Quote a value for an #SBATCH line, where sbatch handles quotes and backslashes and expands nothing."""
    text = " ".join(str(value).splitlines())
    return text if re.fullmatch(r"[\w@%+=:,./-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
