"""Sorting tensors into components and classes. Names that differ only in their numbers are classified once."""

import re
from functools import lru_cache

from expspec.models.names import component, unwrapped

_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_NOT_OF_THE_CLASS = re.compile(r"\.(\d+|base_layer|modules_to_save|default)(?=\.|$)")
_NORM = re.compile(r"(norm\w*|ln_\w+)\.weight$", re.IGNORECASE)

_cached_component = lru_cache(maxsize=4096)(component)


def component_of(name: str) -> str:
    """`component`, fast enough for the tens of thousands of tensors in a mixture of experts."""
    return _cached_component(name.translate(_DIGITS_TO_ZERO))


def class_of(name: str) -> str:
    """What a tensor has in common with its like in other layers, such as `input_layernorm.weight`.

    A vision or audio tower is one class, since many have single tensors that the model never uses.
    """
    part = component_of(name)
    if part not in ("language", "embeddings"):
        return part
    segments = _NOT_OF_THE_CLASS.sub("", unwrapped(name)).split(".")
    return "lora_magnitude_vector" if "lora_magnitude_vector" in segments else ".".join(segments[-2:])


def is_norm(name: str) -> bool:
    return bool(_NORM.search(name))
