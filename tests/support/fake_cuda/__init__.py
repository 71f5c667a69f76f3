"""A stand-in for CUDA: a job for a GPU runs on the CPU, takes expspec's GPU branches, and obeys CUDA's placement rules.

The numbers are real, so sampling, rewards and `verify` all work. It shows nothing about kernels, NCCL or speed.
Call `install` first in each process. It cannot be undone.
"""

import os
from pathlib import Path

NAME, MEMORY, CAPABILITY = "NVIDIA H100 80GB HBM3", 85_029_158_912, (9, 0)
FAULT = "FAKE CUDA:"
"""Starts each line on standard error about an operation that CUDA would refuse."""
INSTALL = "import support.fake_cuda\nsupport.fake_cuda.install()\n"


def is_requested():
    """Whether the `gpu` tests are to run on the stand-in."""
    return os.environ.get("FAKE_CUDA") == "1"


def environment():
    """Variables with which a job that is launched in a subprocess installs the stand-in in each rank."""
    here = Path(__file__).parent
    folders = [here / "site", here.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def faults(log):
    return sorted({line[line.index(FAULT) :] for line in log.splitlines() if FAULT in line})


def install():
    from support.fake_cuda import card, memory, placement, stack

    stack.install()
    card.install()
    memory.install()
    placement.install()
