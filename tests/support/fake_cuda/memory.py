"""Counting the bytes of live tensors, as `torch.cuda.max_memory_allocated` does. Host tensors are counted too."""

import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from trl.kernels import chunked_logprob

from support.fake_cuda import card


class _Allocations(TorchDispatchMode):
    """Unlike a function mode, this also sees the backward pass."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # a DTensor calls again, with its local part
        result = function(*args, **kwargs or {})
        for tensor in (result,) if type(result) is torch.Tensor else tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if id(storage) not in self.live:
            self.live.add(id(storage))
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes()).atexit = False

    def _free(self, key, size):
        self.live.remove(key)
        self.now -= size


def _in_place(kernel):
    """The CPU's version of a Triton or cuBLAS kernel, whose temporary tensors a GPU never allocates."""

    def uncounted(*args, **kwargs):
        with _disable_current_modes():
            return kernel(*args, **kwargs)

    return uncounted


def install():
    for name in ("_forward_tile", "_backward_tile", "_addmm_fp32"):
        setattr(chunked_logprob, name, _in_place(getattr(chunked_logprob, name)))
    allocations = _Allocations().__enter__()
    for kind in ("allocated", "reserved"):
        card.answer(f"memory_{kind}", lambda *_: allocations.now)
        card.answer(f"max_memory_{kind}", lambda *_: allocations.peak)
