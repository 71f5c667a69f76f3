"""Trains what plan.json describes. Written by expspec; launch.sh starts it, once per device."""

import sys
from pathlib import Path

from expspec.runtime.training import main

if __name__ == "__main__":
    sys.exit(main(run_dir=Path(sys.argv[1])))
