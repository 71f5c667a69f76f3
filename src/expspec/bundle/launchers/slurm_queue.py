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

from expspec.bundle.launchers.slurm_commands import call
from expspec.spec.model import Spec

STUDY_MANIFEST = "study.json"
Listing = dict[Path, tuple[str, str | None]]
"""The id and the cluster of each run folder's job."""

_JOB = re.compile(r"(?P<id>\d+(?:_(?P<task>\d+))?)\t(?P<cwd>[^\t]*)\t(?P<command>.*)")
_COMMAND = re.compile(r"(?P<script>(?:.*?/)?(?:job|array(?:-\d+)?)\.sbatch)(?: (?P<folder>.+?))?(?: --resume)?")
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
    for line in lines.split("\n"):
        if line.startswith("CLUSTER: "):
            cluster = line.removeprefix("CLUSTER: ").strip()
        elif (job := _JOB.fullmatch(line)) and (folder := _folder_of(Path(job["cwd"]), job["command"], job["task"])):
            found.setdefault(folder.resolve(), (job["id"], cluster))
    return found


def _folder_of(cwd: Path, command: str, task: str | None) -> Path | None:
    """The run folder that a job's command names. None if it is another program, or Slurm shows no arguments."""
    words = _COMMAND.fullmatch(command)
    if words is None or words["folder"] is None:
        return None
    script, folder = cwd / words["script"], cwd / words["folder"]
    if script.name == "job.sbatch":
        return folder
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        arrays = json.loads((script.parent / STUDY_MANIFEST).read_bytes())["arrays"]
        return folder / str(arrays[script.name][int(task or "")])
    return None
