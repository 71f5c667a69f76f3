"""`launcher: slurm`: job.sbatch, and a launch.sh that submits it."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from expspec.bundle.launchers.base import Job, Launcher
from expspec.bundle.launchers.local import LocalJob
from expspec.bundle.launchers.scripts import render_script
from expspec.bundle.launchers.slurm_client import SlurmJob
from expspec.bundle.launchers.slurm_commands import SUBMIT_VARIABLE
from expspec.bundle.resume import SLURM_CLUSTER, SLURM_JOB, SLURM_REQUEUES
from expspec.bundle.templating import slug
from expspec.plan.allocation import allocation, save_seconds
from expspec.plan.hardware.gpus import gpu_of
from expspec.plan.plan import Plan
from expspec.record.names import MODEL, RECORD
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec
from expspec.spec.slurm import Slurm

SCRIPT_VALUES = {
    "job_file": SLURM_JOB,
    "cluster_file": SLURM_CLUSTER,
    "requeues_file": SLURM_REQUEUES,
    "record": RECORD,
    "model": MODEL,
    "idle_launches": 3,
    "submit_variable": SUBMIT_VARIABLE,
}
"""What the templates of batch scripts share. A job gives up after `idle_launches` that saved nothing."""


class SlurmLauncher(Launcher):
    editable_files = ("job.sbatch",)

    def files(self, plan: Plan, common: Mapping[str, bytes], inputs: Inputs, folder: Path) -> dict[str, bytes]:
        target = plan.spec.target
        options = (target.slurm or Slurm()).srun_options
        values = {
            "sbatch": sbatch_lines(plan.spec),
            "srun": [f"--{name}" + ("" if value is None else f"={value}") for name, value in options.items()],
            "image_hash": hashlib.sha256((target.image or "").encode()).hexdigest()[:8],
        }
        return {
            "launch.sh": render_script("submit.sh", plan, **SCRIPT_VALUES),
            "job.sbatch": render_script("job.sbatch", plan, **SCRIPT_VALUES, **values),
        }

    def how_to_start(self, spec: Spec) -> None:
        return None

    def submit(self, spec: Spec, run_dir: Path, resume: bool, variables: Mapping[str, str]) -> Job:
        environment = {**os.environ, **variables}
        if environment.get("SLURM_JOB_ID") and environment.get(SUBMIT_VARIABLE) != "1":  # launch.sh runs the job here
            return LocalJob(spec, run_dir, resume, variables, dies_with_parent=False)
        return SlurmJob.submit(spec, run_dir, resume, variables)

    def active_job(self, run_dir: Path, spec: Spec | None = None) -> Job | None:
        job = SlurmJob.active_in(run_dir)
        return SlurmJob.queued_for(run_dir, spec) if job is None and spec and spec.target.launcher == "slurm" else job


def sbatch_lines(spec: Spec, more: Mapping[str, object] | None = None) -> list[str]:
    """The #SBATCH lines that request a spec's resources. `more` adds or replaces options, such as `array`.

    A script with these lines can run any bundle of that size: `exec bash BUNDLE/job.sbatch RUN_DIR`.
    """
    slurm, size, gpu = spec.target.slurm or Slurm(), allocation(spec), gpu_of(spec)
    gpus = f"{slurm.gres or (f'gpu:{gpu.slurm}' if gpu else 'gpu')}:{size.gpus}"
    gpu_requests = {"gres": {"gres": gpus}, "gpus-per-node": {"gpus-per-node": gpus.removeprefix("gpu:")}, "none": {}}
    requested: dict[str, object] = {
        "job-name": slug(spec.name),
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time,
        "nodes": size.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": size.cpus,
        **(gpu_requests[slurm.gpu_flag] if size.gpus else {}),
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
