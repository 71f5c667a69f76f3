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
