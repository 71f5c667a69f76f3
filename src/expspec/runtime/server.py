"""The vLLM server of a job: on GPUs of its own, from the model folder that the job has checked."""

import http.client
import os
import sys
import time
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.secrets import redact_text
from expspec.core.text import display_path, pluralize
from expspec.plan.vllm import SERVER_RUNS, server_devices, server_has_own_node
from expspec.record.names import BUNDLE
from expspec.runtime.processes import Child, free_port
from expspec.spec.model import Spec

LOG = "vllm.log"
START_SECONDS = 1800
STOP_SECONDS = 20


def split_devices(spec: Spec) -> tuple[str, str]:
    """Split this node's CUDA_VISIBLE_DEVICES between the trainers and the server."""
    training = 0 if server_has_own_node(spec) else spec.target.devices_per_node
    needed = training + server_devices(spec)
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = [str(number) for number in range(needed)] if given is None else list(filter(None, given.split(",")))
    if len(devices) < needed:
        message = (
            f"This node needs {pluralize(needed, 'GPU')}, {server_devices(spec)} of them for the vLLM server, and "
            f"CUDA_VISIBLE_DEVICES names {len(devices)}."
        )
        fix = "Give the job more GPUs, lower `target.devices_per_node`, or use `mode: colocate`."
        raise RuleViolation(SERVER_RUNS.fail(message, fix=fix, field="target.vllm"))
    return ",".join(devices[:training]), ",".join(devices[training:needed])


class Server:
    """A running server. It listens only on `host`, since anyone who can reach it can replace its weights."""

    def __init__(self, spec: Spec, run_dir: Path, model: str, host: str) -> None:
        self.host, self.port, self.log = host, free_port(host), run_dir / LOG
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        self._allowed = spec.trl.get("vllm_server_timeout") or START_SECONDS
        self._started = time.monotonic()
        environment = {
            "CUDA_VISIBLE_DEVICES": split_devices(spec)[1],
            "EXPSPEC_PYTHON": sys.executable,
            "HF_HUB_OFFLINE": "1",
            "VLLM_HOST_IP": host,
        }
        with self.log.open("ab") as log:
            self._first_byte = log.tell()
            command = ["bash", str(run_dir / BUNDLE / "vllm.sh"), model, host, str(self.port)]
            self._child = Child(command, environment, log)

    def is_ready(self) -> bool:
        """Whether the server answers. Raises RuleViolation if it has exited or timed out."""
        self.require_alive()
        connection = http.client.HTTPConnection(self.host, self.port, timeout=5)
        try:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return True
        except (OSError, http.client.HTTPException):
            pass
        finally:
            connection.close()
        if time.monotonic() - self._started > self._allowed:
            raise RuleViolation(
                self._failure(f"did not answer within {self._allowed:g} seconds (`trl.vllm_server_timeout`)")
            )
        return False

    def require_alive(self) -> None:
        if (code := self._child.code) is not None:
            raise RuleViolation(self._failure(f"ended with exit code {code}"))

    def stop(self) -> None:
        self._child.end(STOP_SECONDS)

    def _failure(self, what: str) -> Finding:
        with self.log.open("rb") as log:
            log.seek(max(self._first_byte, self.log.stat().st_size - (1 << 16)))
            lines = log.read().decode(errors="replace").strip().splitlines()
        cause = next((line for line in lines if "Error: " in line), lines[-1] if lines else "")
        message = f"The vLLM server {what}." + (f"\n{redact_text(cause.strip())[:400]}" if cause else "")
        return SERVER_RUNS.fail(message, file=display_path(self.log))
