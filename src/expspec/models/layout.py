"""A model's modules and tensors, under the names that transformers gives them once it is loaded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

Kind = Literal["linear", "embedding", "convolution", "head", "experts", "router", "other"]
Shape = tuple[int, ...]

MOST_LAYERS = 1024


class UnknownArchitecture(Exception):
    """The tensors cannot be derived from this config. The message is a clause that says why."""


@dataclass(frozen=True, slots=True)
class Module:
    """A module with its own tensors. A `weight` is (outputs, inputs, ...). A `tied` module shares another's weight."""

    name: str
    kind: Kind
    shapes: Mapping[str, Shape]
    vision: bool = False
    tied: bool = False

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


@dataclass(frozen=True)
class Decoder:
    """The language model's sizes.

    `mlp` is the width that one token passes through, over all its active experts. `linear_layers` of the `layers` use
    linear attention, which has values of `linear_width` and no key-value cache.
    """

    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    norms: int = 2
    qk_norm: bool = False
    active_experts: int = 0
    linear_layers: int = 0
    linear_width: int = 0
    windowed: bool = False


@dataclass(frozen=True)
class Tower:
    """A vision encoder's sizes, and how many of its patches become one token of the language model.

    `pixels_per_token` is None where the number of tokens does not follow from an image's area.
    """

    layers: int
    hidden: int
    mlp: int
    patches_per_token: int
    pixels_per_token: int | None = None


@dataclass(frozen=True, eq=False)
class Architecture:
    model_type: str
    modules: tuple[Module, ...]
    decoder: Decoder
    tower: Tower | None = None

    @cached_property
    def tensors(self) -> int:
        return sum(len(module.shapes) for module in self.modules if not module.tied)

    @cached_property
    def elements(self) -> int:
        return sum(module.elements for module in self.modules if not module.tied)

    @cached_property
    def elements_without_head(self) -> int:
        """The size as a sequence classifier, which has no output head over the vocabulary."""
        return sum(module.elements for module in self.modules if module.kind != "head")

    @cached_property
    def vision_elements(self) -> int:
        return sum(module.elements for module in self.modules if module.vision)

    @cached_property
    def linear_elements(self) -> int:
        """The number of weights that bitsandbytes quantizes: not the embeddings, the head or fused experts."""
        return sum(math.prod(module.shapes["weight"]) for module in self.modules if module.kind == "linear")

    @cached_property
    def vocabulary_elements(self) -> int:
        """The embeddings and, unless it is tied to them, the head."""
        tied = any(module.tied for module in self.modules)
        return self.decoder.vocabulary * self.decoder.hidden * (1 if tied else 2)

    @property
    def layer_elements(self) -> int:
        return (self.elements - self.vision_elements - self.vocabulary_elements) // self.decoder.layers


@dataclass
class Builder:
    modules: list[Module] = field(default_factory=list)
    vision: bool = False

    def add(self, name: str, kind: Kind, **shapes: Shape) -> None:
        self.modules.append(Module(name, kind, shapes, self.vision))

    def weight(self, name: str, kind: Kind, shape: Shape, bias: bool = False) -> None:
        self.add(name, kind, weight=shape, **({"bias": shape[:1]} if bias else {}))

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = False) -> None:
        self.weight(name, "linear", (outputs, inputs), bias)

    def norm(self, name: str, width: int, bias: bool = False) -> None:
        self.weight(name, "other", (width,), bias)

    def gated_mlp(self, name: str, hidden: int, width: int, bias: bool = False) -> None:
        self.linear(f"{name}.gate_proj", hidden, width, bias)
        self.linear(f"{name}.up_proj", hidden, width, bias)
        self.linear(f"{name}.down_proj", width, hidden, bias)


def size(config: Mapping[str, Any], key: str, default: int | None = None, *, most: int = 2**24) -> int:
    """Read a dimension from a config. `default` is used if it is absent or null."""
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value <= most:
        raise UnknownArchitecture(f"its config.json has no usable `{key}`")
    return value


def section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = config.get(key)
    return value if isinstance(value, Mapping) else {}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part of a config, which older vision-language models keep at the top."""
    return section(config, "text_config") or config


def items(config: Mapping[str, Any], key: str, default: list[Any]) -> list[Any]:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, list) or len(value) > MOST_LAYERS:
        raise UnknownArchitecture(f"its config.json has no usable `{key}`")
    return value
