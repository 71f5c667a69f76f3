"""Finding a run folder's job in the queue. One that plain `sbatch` queued leaves no trace there until it starts."""

import contextlib
import functools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from expspec.bundle.launchers.slurm_commands import call, cluster_options
from expspec.bundle.resume import SLURM_JOB
from expspec.spec.model import Spec

STUDY_MANIFEST = "study.json"
Listing = dict[Path, tuple[str, str | None]]
"""The id and the cluster of each run folder's job."""

_JOB = re.compile(r"(?P<id>\d+(?:_(?P<task>\d+))?)\t(?P<cwd>[^\t]*)\t(?P<command>.*)")
_SCRIPT = re.compile(r"(?:.*?/)?(?:job|array(?:-\d+)?)\.sbatch(?= |$)")
_kept_listing: ContextVar[Callable[[str | None], Listing] | None] = ContextVar("kept_listing", default=None)


def queued_job(run_dir: Path, spec: Spec) -> tuple[str, str | None] | None:
    """The id and the cluster of a job of this user's that was submitted for `run_dir`, and has not ended."""
    options = spec.target.slurm.options if spec.target.slurm else {}
    clusters = os.environ.get("SBATCH_CLUSTERS") or options.get("clusters") or options.get("cluster")
    return (_kept_listing.get() or _listing)(clusters).get(run_dir.resolve())


@contextlib.contextmanager
def one_listing() -> Iterator[None]:
    """List the queue only once in this block, however many runs it launches."""
    token = _kept_listing.set(functools.cache(_listing))
    try:
        yield
    finally:
        _kept_listing.reset(token)


def _listing(clusters: str | None) -> Listing:
    if not shutil.which("squeue"):
        return {}
    command = ["squeue", "--noheader", "--array", f"--user={os.getuid()}", "--format=%i\t%Z\t%o"]
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    lines = call(*command, *([f"--clusters={clusters}"] if clusters else []), environment=unfiltered).stdout
    found: Listing = {}
    cluster = None if clusters == "all" or "," in (clusters or "") else clusters
    submit_line = functools.cache(_submit_line)
    for line in lines.split("\n"):
        if line.startswith("CLUSTER: "):
            cluster = line.removeprefix("CLUSTER: ").strip()
        elif (job := _JOB.fullmatch(line)) and (script := _SCRIPT.match(job["command"])):
            cwd, words = Path(job["cwd"]), job["command"]
            if words == script[0] and not _names_job(cwd / script[0], job["id"]):  # newer releases drop the arguments
                words = submit_line(job["id"].partition("_")[0], cluster)
            if folder := _folder_of(cwd, cwd / script[0], words, job["task"]):
                found.setdefault(folder.resolve(), (job["id"], cluster))
    return found


def _names_job(script: Path, job_id: str) -> bool:
    """Whether a script is in the bundle of a run folder that already names this job."""
    with contextlib.suppress(OSError, ValueError):
        return (script.parent.parent / SLURM_JOB).read_text().strip() == job_id
    return False


def _submit_line(job_id: str, cluster: str | None) -> str:
    """The sbatch command that queued a job. The newest releases show it, and earlier ones keep it in the accounts."""
    options = cluster_options(cluster)
    if shown := re.search(
        r"^\s*SubmitLine=(.*)", call("scontrol", *options, "show", "job", job_id).stdout, re.MULTILINE
    ):
        return shown[1]
    if not shutil.which("sacct"):
        return ""
    fields = ["--noheader", "--allocations", "--parsable2", "--format=SubmitLine"]
    return call("sacct", *options, f"--jobs={job_id}", *fields).stdout.partition("\n")[0]


def _folder_of(cwd: Path, script: Path, command: str, task: str | None) -> Path | None:
    """The run folder that a command gives to a script. Slurm joins the arguments with spaces, and quotes none."""
    if not (given := re.search(rf"(?:^|[ /]){re.escape(script.name)} (.+?)(?: --resume)?$", command)):
        return None
    if script.name == "job.sbatch":
        return cwd / given[1]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        arrays = json.loads((script.parent / STUDY_MANIFEST).read_bytes())["arrays"]
        return cwd / given[1] / str(arrays[script.name][int(task or "")])
    return None
