"""What torch says of the GPU.

Only expspec is told that there is one; libraries would call kernels that are not there.
"""

import os
import sys
import types

import torch

from support import fake_cuda

GPU = torch.device("cpu", 0)
"""Plays the GPU. Plain `cpu` is the host."""
# TRL's configs choose their padding by the GPU.
_TOLD = ("expspec.", "trl.trainer.sft_config", "trl.trainer.grpo_config", "__main__")
_ONLY_PASS_ON = ("device", "__torch_function__", "handle_torch_function")


class CudaDevice(str):
    """Reads like `cuda:0`, and torch takes it for the device that plays it."""

    type, index = "cuda", 0
    __hash__ = GPU.__hash__

    def __eq__(self, other):
        return other is CUDA or other == GPU

    def __ne__(self, other):
        return not self == other


CUDA = CudaDevice(GPU)


def is_told():
    """Whether the code that is asking gets to see a GPU."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith(__package__) or frame.f_code.co_name in _ONLY_PASS_ON
    ):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(_TOLD)


def device():
    return CUDA if is_told() else GPU


def answer(name, fake):
    """Replace a function of `torch.cuda` for the code that sees a GPU."""
    real = getattr(torch.cuda, name)
    setattr(torch.cuda, name, lambda *args, **kwargs: (fake if is_told() else real)(*args, **kwargs))


class _Version(types.ModuleType):
    @property
    def cuda(self):
        return "13.0" if is_told() else vars(self)["cuda"]


def install():
    major, minor = fake_cuda.CAPABILITY
    properties = types.SimpleNamespace(name=fake_cuda.NAME, total_memory=fake_cuda.MEMORY, major=major, minor=minor)
    answers = {
        "is_available": True,
        "device_count": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "current_device": 0,
        "get_device_properties": properties,
        "get_device_name": fake_cuda.NAME,
        "get_device_capability": fake_cuda.CAPABILITY,
        "get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        "mem_get_info": (fake_cuda.MEMORY, fake_cuda.MEMORY),
        "synchronize": None,
        "empty_cache": None,
        "init": None,
    }
    for name, value in answers.items():
        answer(name, lambda *_, value=value, **__: value)
    torch.version.__class__ = _Version
    # The GPU shares the host's generator, which `fork_rng` always saves.
    fork_rng = torch.random.fork_rng
    torch.random.fork_rng = lambda *_, **__: fork_rng([])
