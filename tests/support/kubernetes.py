"""A real Kubernetes API server and Job controller on loopback, in a network namespace of their own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.launching import until

_SEARCH_PATH = os.pathsep.join(filter(None, [os.environ.get("K8S_BIN"), os.environ["PATH"], "/usr/sbin", "/sbin"]))
_NAMESPACES = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def _missing(*programs):
    return ", ".join(program for program in programs if not shutil.which(program, path=_SEARCH_PATH))


def _obstacle():
    if missing := _missing("etcd", "kube-apiserver", "kube-controller-manager", "kubectl"):
        return f"{missing} not in K8S_BIN or on the PATH (conda-forge: kubernetes-server kubernetes-client etcd)"
    if missing := _missing("ip", "unshare", "nsenter", "pivot_root", "openssl"):
        return f"{missing} not installed (Debian: iproute2 util-linux openssl)"
    if os.geteuid() != 0:
        return "running pods needs root"
    if subprocess.run([*_NAMESPACES, "unshare", "--map-user=1000", "true"], capture_output=True).returncode:
        return "this machine does not allow network, PID and user namespaces"
    return None


@dataclass
class Cluster:
    pid: int
    folder: Path

    def kubectl(self, *arguments, stdin=None):
        command = ["nsenter", "-t", str(self.pid), "-n", "kubectl", *map(str, arguments)]
        variables = {"PATH": _SEARCH_PATH, "HOME": str(self.folder), "KUBECONFIG": str(self.folder / "kubeconfig")}
        text = None if stdin is None else json.dumps(stdin)
        return subprocess.run(command, input=text, env=variables, capture_output=True, text=True, timeout=600)

    def call(self, *arguments, stdin=None):
        """Run kubectl, which must succeed without a warning, such as one of Pod Security."""
        result = self.kubectl(*arguments, stdin=stdin)
        assert (result.returncode, result.stderr) == (0, ""), f"{result.stderr}\n{self.logs()}"
        return result.stdout

    def get(self, *arguments):
        return json.loads(self.call("get", *arguments, "-o", "json"))

    def claim(self, name):
        return self.folder / "claims" / name

    def pods(self, job):
        """The folders of a Job's pods so far, oldest first. Each has a `log` and, once it has ended, its `code`."""
        logs = self.folder.glob(f"pods/{job}-*/log")
        return sorted((log.parent for log in logs), key=lambda pod: (pod / "hosts").stat().st_mtime_ns)

    def exit_codes(self, job, index):
        return [int(code) for pod in self.pods(f"{job}-{index}") if (code := _text(pod / "code"))]

    def reaches(self, job, condition):
        """Wait for a condition. Fails at once if the kubelet has crashed, or a pod of the Job has failed for good."""

        def is_broken():
            return _text(self.folder / "kubelet.log") or {"1", "2", "3"} & {_text(p / "code") for p in self.pods(job)}

        until(lambda: condition() or is_broken(), job)
        assert condition(), self.logs()

    def logs(self):
        files = [self.folder / "kubelet.log", *sorted(self.folder.glob("pods/*/log"))]
        return "\n".join(f"== {file}\n{_text(file)[-3000:]}" for file in files)


def _text(file):
    return file.read_text(errors="replace") if file.exists() else ""


@contextlib.contextmanager
def cluster():
    if obstacle := _obstacle():
        pytest.skip(obstacle)
    with tempfile.TemporaryDirectory(prefix="k8s-", dir="/tmp") as name:  # a socket's path must be short
        command = [*_NAMESPACES, "bash", str(Path(__file__).with_suffix(".sh")), name, sys.executable]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env={"PATH": _SEARCH_PATH, "HOME": name}, text=True, **pipes) as daemons:
            said = daemons.stdout.readline()
            assert said == "up\n", "\n".join(f"== {log}\n{_text(log)[-2000:]}" for log in Path(name).glob("*.log"))
            yield Cluster(daemons.pid, Path(name))
