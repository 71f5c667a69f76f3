"""Checkpoints that were saved quantized: the shapes of their weights unpacked, and the memory that they take packed."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from expspec.models.architectures import quantization
from expspec.models.layout import Architecture, Packed, Shape, UnknownArchitecture, section
from expspec.models.names import is_buffer
from expspec.models.sizes import language_config, number

DEQUANTIZED_BY_TRL = {"fp8": 1, "mxfp4": 0.5}
"""TRL dequantizes these for training, and vLLM keeps them quantized, at this many bytes per weight."""

# What is saved beside a packed weight in order to unpack it.
_BESIDE = re.compile(
    r"\w*scales?(_inv|_2)?|\w*zero(s|_point)?|(weight_)?g_idx|weight_(shape|format)|SCB|codebooks|weight\..+"
)
_PART = re.compile(r"(.*?)\.(weight\..+|[^.]+)")


class Saved(NamedTuple):
    """A tensor in a safetensors header."""

    dtype: str
    shape: Shape
    nbytes: int


class Unpacked(NamedTuple):
    """A parameter. `packed_bytes` is 0 unless it is quantized. Where the header lacks its shape, that is a guess."""

    shape: Shape
    packed_bytes: int = 0
    is_guess: bool = False


def stays_packed(config: Mapping[str, Any]) -> str | None:
    """The checkpoint's quantization method, if its weights are still quantized during training."""
    method = quantization(config)
    return None if method in DEQUANTIZED_BY_TRL else method


def bits_of(config: Mapping[str, Any]) -> int:
    """The fewest bits that a quantized weight has, or 0 if the config does not say."""
    settings = section(config, "quantization_config")
    if settings.get("load_in_8bit") or settings.get("load_in_4bit"):
        return 8 if settings.get("load_in_8bit") else 4
    groups = section(settings, "config_groups")
    grouped = [number(section(section(groups, name), "weights"), "num_bits") for name in groups]
    return number(settings, "bits", "w_bit", "nbits") or min(grouped, default=8 * ("fp8" in str(quantization(config))))


def packed_by_config(config: Mapping[str, Any], architecture: Architecture) -> Packed:
    """The least that a checkpoint can take: every matrix that its method can quantize, without the scales."""
    if not (bits := bits_of(config)):
        raise UnknownArchitecture(f"its weights are quantized by {quantization(config)}, to an unknown number of bits")
    elements = architecture.linear_elements
    if quantization(config) != "bitsandbytes":
        elements += sum(module.elements for module in architecture.modules if module.kind == "experts")
    return Packed(elements, elements * bits // 8)


def unpacked(config: Mapping[str, Any], tensors: Mapping[str, Saved]) -> dict[str, Unpacked]:
    """The model's parameters and float buffers, by their saved names."""
    if not quantization(config):
        return {name: Unpacked(tensor.shape) for name, tensor in tensors.items() if _is_float(tensor)}
    modules: dict[str, dict[str, Saved]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if found := _PART.fullmatch(name):
            modules[found[1]][found[2]] = tensor
    bits, hidden = bits_of(config), number(language_config(config), "hidden_size", "n_embd")
    return {
        f"{name}.{part}": tensor
        for name, parts in modules.items()
        for part, tensor in _of_module(parts, bits, hidden).items()
    }


def _is_float(tensor: Saved) -> bool:
    return tensor.dtype in ("BF16", "F16", "F32", "F64")


def _of_module(parts: Mapping[str, Saved], bits: int, hidden: int) -> dict[str, Unpacked]:
    found = {}
    for part, tensor in parts.items():
        if part.endswith("_blocks") and len(tensor.shape) == 4:  # MXFP4: (experts, outputs, blocks, 32 weights)
            experts, outputs, blocks, size = tensor.shape
            found[part.removesuffix("_blocks")] = Unpacked((experts, 2 * blocks * size, outputs), tensor.nbytes)
        elif _BESIDE.fullmatch(part) or is_buffer(part):
            continue
        elif tensor.dtype.startswith("F8") and part != "weight":
            found[part] = Unpacked(tensor.shape, tensor.nbytes)
        elif _is_packed(part, parts):
            nbytes = sum(other.nbytes for name, other in parts.items() if name != "bias")
            shape = _shape(part, parts, bits)
            found["weight"] = Unpacked(shape or _guessed_shape(tensor, bits, hidden), nbytes, is_guess=shape is None)
    beside = {part for part in parts if _BESIDE.fullmatch(part)} if found else {"k_scale", "v_scale"}
    plain = {part: Unpacked(tensor.shape) for part, tensor in parts.items() if _is_float(tensor) and part not in beside}
    return plain | found


def _is_packed(part: str, parts: Mapping[str, Saved]) -> bool:
    """Whether a tensor stands in for its module's weight. bitsandbytes may store its bits under a float dtype."""
    if "weight" in parts:
        return part == "weight" and (not _is_float(parts[part]) or "weight.absmax" in parts)
    return not _is_float(parts[part]) and len(parts[part].shape) > 1


def _shape(part: str, parts: Mapping[str, Saved], bits: int) -> Shape | None:
    """The shape of a quantized weight, where it follows from the header."""
    tensor = parts[part]
    if part == "weight" and (tensor.dtype.startswith("F8") or "SCB" in parts):
        return tensor.shape
    if len(tensor.shape) != 2 or not bits or not tensor.nbytes:
        return None
    (rows, columns), elements = tensor.shape, tensor.nbytes * 8 // bits
    if part == "weight_packed":  # compressed-tensors packs each row
        return rows, elements // rows
    if part == "qweight" and "scales" in parts and len(parts["scales"].shape) == 2:
        # GPTQ packs along the inputs, and AWQ along the outputs. Both have a scale for each output.
        outputs = parts["scales"].shape[1]
        if outputs in (columns, elements // rows):
            return outputs, elements // outputs
    return None


def _guessed_shape(tensor: Saved, bits: int, hidden: int) -> Shape:
    """bitsandbytes saves a flat tensor. One side of nearly every matrix is as long as the hidden size."""
    elements = tensor.nbytes * 8 // (bits or 8)
    return (elements // hidden, hidden) if hidden and elements % hidden == 0 else (elements, 1)
