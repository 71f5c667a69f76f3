"""Starting a run's bundle, and waiting for it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from expspec.core.record import BUNDLE
from expspec.spec.model import Spec


def launch(spec: Spec, run_dir: Path, *, resume: bool, offline: bool) -> int:
    """Run `launch.sh` with this Python. SIGTERM is passed on; Ctrl-C reaches the script from the terminal."""
    environment = os.environ | {"EXPSPEC_PYTHON": sys.executable, "EXPSPEC_VERIFY": "0"}
    if offline:
        environment["HF_HUB_OFFLINE"] = "1"
    run_dir = run_dir.resolve()
    command = ["bash", str(run_dir / BUNDLE / "launch.sh"), str(run_dir), *(["--resume"] if resume else [])]
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=2) as job:
        before = {
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: job.terminate()),
            signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        }
        try:
            return job.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
