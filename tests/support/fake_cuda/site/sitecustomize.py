"""Python runs this at start-up where the folder is on PYTHONPATH: it gives training processes the stand-in for CUDA."""

import sys
from pathlib import Path

if "accelerate.commands.launch" not in sys.orig_argv and "expspec.runtime.node" not in sys.orig_argv:  # noqa: SIM102
    if any(Path(argument).name in ("train.py", "recorder.py") for argument in sys.orig_argv):
        from support import fake_cuda

        fake_cuda.install()
