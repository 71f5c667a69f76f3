"""The interface between a launcher and the commands `compile` and `run`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from expspec.core.errors import ExpspecError
from expspec.plan.plan import Plan
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec


@dataclass(frozen=True)
class JobExit:
    """How a job ended, as its launcher saw it. The run record has the verdict."""

    startup_error: ExpspecError | None
    """Raised if the job wrote no record. None if the user stopped the job."""
    note: str | None = None
    """Printed if it did write one: what a record cannot know, such as a time limit or a lost node."""
    was_interrupted: bool = False
    """Whether this process got Ctrl-C or SIGTERM while it followed the job."""


class Job(Protocol):
    """A job that a launcher has started or queued."""

    id: str | None
    """The scheduler's id, if it has one."""
    name: str
    is_detached: bool
    """Whether a scheduler owns it, so that it outlives this process."""

    def follow(self) -> JobExit | None:
        """Copy the job's output to standard error until it ends. Returns None if the user stops following first."""


class Launcher(Protocol):
    """One way to start a bundle. Subclass it to inherit the defaults."""

    editable_files: tuple[str, ...] = ()
    """Files that only request resources. A site may edit them, so plan.json has no hash of them."""
    starts_without_expspec: bool = False
    """Whether the job gets a fresh machine, on which it must first install expspec."""

    def files(self, plan: Plan, common: Mapping[str, bytes], inputs: Inputs, folder: Path) -> dict[str, bytes]:
        """The files that it adds, launch.sh among them, to the `common` files of a bundle written to `folder`."""

    def how_to_start(self, spec: Spec) -> str | None:
        """Instructions for starting the bundle by hand, or None if `submit` can start it."""

    def submit(self, spec: Spec, run_dir: Path, resume: bool, variables: Mapping[str, str]) -> Job:
        """Start the bundle in `run_dir` with these extra environment variables."""
        raise ExpspecError(f"`expspec run` cannot submit to {spec.target.launcher}.", fix=self.how_to_start(spec))

    def active_job(self, run_dir: Path, spec: Spec | None = None) -> Job | None:
        """The detached job of `run_dir`, if it is queued or running. With `spec`, its scheduler's queue is searched."""
        return None
