"""A sample of the policy's weights, with the values that vLLM should hold.

It is computed apart from TRL's synchronization, so that it also shows an adapter that TRL fails to merge.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.distributed.tensor import DTensor

TENSORS = 24
ELEMENTS = 2**15


@torch.no_grad()
def sample_weights(model: Any, dtype: torch.dtype, device: torch.device) -> dict[str, torch.Tensor]:
    """The same elements at each call, of tensors that training changes, rounded to `dtype`. Every rank calls this."""
    sources = _changing(model)
    sample = {}
    # The strides are odd, since an even one could stay in one column of a matrix.
    for name in list(sources)[:: len(sources) // TENSORS | 1]:
        source = sources[name]
        is_adapted = isinstance(source, LoraLayer)
        with _gathered(list(source.parameters()) if is_adapted else [source]):
            weight = _merged(source) if is_adapted else source
            flat = (weight.to(device).full_tensor() if isinstance(weight, DTensor) else weight).reshape(-1)
            sample[name] = flat[:: flat.numel() // ELEMENTS | 1].to("cpu", dtype, copy=True)
    return sample


def _changing(model: Any) -> dict[str, Any]:
    """The LoRA layers and the fully trained matrices. Vectors count only if nothing else is trained."""
    layers = {f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad and ".lora_" not in name}
    matrices = {name: p for name, p in trained.items() if len(getattr(p, "ds_shape", p.shape)) > 1}
    return layers | matrices or trained


def _merged(layer: Any) -> Any:
    """The base weight plus the adapter's, in the base's dtype. DoRA's magnitudes only add to what changes."""
    weight = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
    if state := getattr(weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight.data, state)
    adapters = (name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A)
    return sum(map(layer.get_delta_weight, adapters), weight).to(weight.dtype)


@contextlib.contextmanager
def _gathered(parameters: list[Any]) -> Iterator[None]:
    """Under ZeRO-3 a parameter is empty outside this block."""
    if not any(hasattr(parameter, "ds_tensor") for parameter in parameters):
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters(parameters):
        yield
