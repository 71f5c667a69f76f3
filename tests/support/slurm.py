"""A real two-node Slurm on loopback, in a network namespace of its own."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.launching import finished, until

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")


def _obstacle():
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        return f"{', '.join(missing)} not installed (Debian: slurm-wlm munge iproute2)"
    if os.geteuid() != 0:
        return "starting Slurm needs root"
    if subprocess.run(["unshare", "-nm", "true"], capture_output=True).returncode:
        return "this machine does not allow a network namespace"
    return None


@dataclass
class Cluster:
    pid: int
    folder: Path

    @property
    def inside(self):
        """What to put before a command so that it runs on the login node."""
        return ["nsenter", "-t", str(self.pid), "-n", "-m", "--wd=.", "env", f"SLURM_CONF={self.folder}/slurm.conf"]

    def call(self, *command):
        result = subprocess.run([*self.inside, *map(str, command)], capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def job(self, number):
        """What `scontrol show job` says, by key."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.call("scontrol", "show", "job", number)))

    def sbatch(self, *arguments, env=None, cwd=None):
        """Queue a script with plain sbatch, and return the job's id."""
        result = finished(*self.inside, "sbatch", "--parsable", *arguments, env=env, cwd=cwd)
        assert result.code == 0, result.text
        return result.out.strip()

    def queue(self):
        return self.call("squeue", "--noheader", "--array", "--format=%i").split()

    def ended(self, number):
        """Wait for a job to leave the queue, and describe it."""
        until(lambda: str(number) not in self.queue(), "the end of the job")
        return self.job(number)

    def requeued(self, number, times=1):
        """Wait for a job to be requeued. Slurm then holds it until its old credential has expired."""
        until(lambda: int(self.job(number)["Restarts"]) >= times or str(number) not in self.queue(), "the requeue")
        assert int(self.job(number)["Restarts"]) >= times, self.job(number)
        until(lambda: self.job(number)["JobState"] != "COMPLETING", "the end of the launch")

    def clear(self):
        if jobs := self.queue():
            self.call("scancel", *jobs)
            until(lambda: not self.queue(), "an empty queue")


@contextlib.contextmanager
def cluster():
    if obstacle := _obstacle():
        pytest.skip(obstacle)
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:  # a socket's path must be short
        os.chmod(folder, 0o755)
        command = ["unshare", "-nm", "bash", str(Path(__file__).with_suffix(".sh")), folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as daemons:
            logs = Path(folder, "daemons.log")
            assert daemons.stdout.readline() == "up\n", logs.read_text() if logs.exists() else "Slurm did not start"
            yield Cluster(daemons.pid, Path(folder))
