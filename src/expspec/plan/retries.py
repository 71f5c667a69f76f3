"""How a job goes on after an interruption: retries after a network error, and the way to resume it by hand."""

from pathlib import Path

from expspec.core.text import display_path
from expspec.spec.model import Spec

PAUSES_VARIABLE = "EXPSPEC_RETRY_PAUSES"
"""The seconds to wait before each retry of a download. Kubernetes and SkyPilot jobs set it. Unset, nothing retries."""
PAUSES = "10 20 40 80 160"
NETWORK_ERROR = 75
"""The job's exit code once the retries are used up: `EX_TEMPFAIL` of sysexits.h. It is no verdict."""


def how_to_resume(spec: Spec, run_dir: Path) -> str:
    if spec.target.launcher == "kubernetes":
        return "A Job that is still active resumes by itself. Otherwise delete it, and apply kubernetes.yaml again."
    if spec.target.launcher == "skypilot":
        return "To continue it, launch skypilot.yaml again."
    return f"Continue it with `expspec run SPEC --run-dir {display_path(run_dir)} --resume`."
