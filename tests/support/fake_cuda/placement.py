"""Following which tensors are on the GPU, and reporting operations that mix them with the host's.

It does not see into backward passes, DTensors or other threads.
"""

import functools
import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from support import fake_cuda
from support.fake_cuda import card

_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "backward", "grad"}
_TAKES_ONLY_THE_SHAPE = {"view_as", "expand_as", "reshape_as"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce_scatter_tensor")
_reported = set()
is_checked = True


def _is_plain(value):
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta


def place_of(tensor):
    """ "gpu", "host", or None for a tensor whose origin was not seen."""
    return getattr(tensor.untyped_storage(), "place", None) if _is_plain(tensor) else None


def put(values, place):
    for value in tree_leaves(values) if place else ():
        if _is_plain(value):
            value.untyped_storage().place = place
    return values


def _named_by(device):
    return "gpu" if torch.device(device).index == 0 else "host"


def _report(what):
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __package__)):
        frame = frame.f_back
    line = f"{fake_cuda.FAULT} {what}, in {frame.f_globals.get('__name__')}:{frame.f_lineno}"
    if is_checked and line not in _reported:
        _reported.add(line)
        print(line, file=sys.stderr, flush=True)


def _is_mixed(name, args, tensors, places):
    if name in _MAY_MIX or name in _TAKES_ONLY_THE_SHAPE or "gpu" not in places:
        return False
    if name in _INDEXING and places[0] == "gpu":  # the indices may be on the host
        return False
    if name == "__setitem__" and places.count("gpu") == 1 and place_of(args[2]) == "gpu":  # a copy to the host
        return False
    return any(place == "host" and tensor.dim() for tensor, place in zip(tensors, places, strict=True))


def _moved(function, name, args, kwargs, places):
    devices = [value for value in (*args[1:], kwargs.get("device")) if isinstance(value, str | torch.device)]
    if name == "cpu":
        destination = "host"
    elif devices:
        destination = _named_by(devices[0])
    else:
        destination = places[-1]
    result = function(*args, **kwargs)
    if places[0] not in (None, destination) and destination and result.untyped_storage() is args[0].untyped_storage():
        result = result.clone()
    return put(result, destination)


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if not is_checked:
            return function(*args, **kwargs)
        if name == "__get__":
            is_on_gpu = function.__self__ is torch.Tensor.device and place_of(args[0]) == "gpu"
            return card.device() if is_on_gpu else function(*args)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        places = [place_of(tensor) for tensor in tensors]
        if name in ("to", "cpu", "type_as"):
            return _moved(function, name, args, kwargs, places)
        if name in ("numpy", "__array__") and places[0] == "gpu" and not kwargs.get("force"):
            _report("numpy() of a GPU tensor")
        if _is_mixed(name, args, tensors, places):
            _report(f"{name} mixes the host and the GPU")
        result = function(*args, **kwargs)
        if name in _MAY_MIX or name in _TAKES_ONLY_THE_SHAPE or name.startswith("_parse"):
            return result
        if any(result is tensor for tensor in tensors):
            return result
        if kwargs.get("device") is not None:
            return put(result, _named_by(kwargs["device"]))
        return put(result, "gpu" if "gpu" in places else None if None in places else "host")


def _as_nccl(collective):
    @functools.wraps(collective)
    def checked(*args, **kwargs):
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        # torch itself puts pickled objects, which are bytes, on the backend's device.
        if any(place_of(tensor) == "host" and tensor.numel() and tensor.dtype != torch.uint8 for tensor in tensors):
            _report(f"{collective.__name__} of a host tensor")
        return collective(*args, **kwargs)

    return checked


def install():
    for name in _COLLECTIVES:
        setattr(torch.distributed, name, _as_nccl(getattr(torch.distributed, name)))
    _Placement().__enter__()
