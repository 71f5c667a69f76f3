"""Trains what plan.json describes. Written by expspec; launch.sh starts it, once per device."""

import gc
import sys
from pathlib import Path

if __name__ == "__main__":
    # The imports make millions of objects that are never freed, and that each garbage collection would visit again.
    gc.disable()
    from expspec.runtime.training import main

    gc.freeze()
    gc.enable()
    sys.exit(main(run_dir=Path(sys.argv[1])))
