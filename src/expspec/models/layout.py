"""A model's modules and tensors, under the names that transformers gives them once it is loaded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from expspec.models.names import token_embeddings_of

Kind = Literal["linear", "embedding", "convolution", "head", "experts", "router", "other"]
Origin = Literal["config", "headers", "transformers"]
Shape = tuple[int, ...]

MOST_LAYERS = 1024


class UnknownArchitecture(Exception):
    """The model's tensors are not known. The message is a clause that says why."""


class DamagedConfig(UnknownArchitecture):
    """The config has a size that no model can have."""


@dataclass(frozen=True, slots=True)
class Module:
    """A module with its own tensors. A `weight` is (outputs, inputs, ...). A `tied` module shares another's weight.

    A `vision` module belongs to an encoder of images or of audio.
    """

    name: str
    kind: Kind
    shapes: Mapping[str, Shape]
    vision: bool = False
    tied: bool = False

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def own_elements(self) -> int:
        """The elements that it shares with no other module."""
        return self.elements - (math.prod(self.shapes["weight"]) if self.tied else 0)


@dataclass(frozen=True)
class Decoder:
    """The language model's sizes.

    `mlp` is the width that one token passes through, over all its active experts. `linear_layers` of the `layers` use
    linear attention, which has values of `linear_width` and no key-value cache. The MLP saves `mlp_tensors` tensors of
    its width. With latent attention, a layer caches `latent_cache` elements for each token.

    Without `has_usual_layers`, as in a state-space model, these sizes do not describe the activations.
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
    mlp_tensors: int = 3
    latent_cache: int = 0
    has_usual_layers: bool = True


@dataclass(frozen=True)
class Tower:
    """A vision encoder's sizes, and how many of its patches become one token of the language model.

    `pixels_per_token` is None where the number of tokens does not follow from an image's area. `layers` is 0 where the
    sizes are not known.
    """

    layers: int
    hidden: int
    mlp: int
    patches_per_token: int
    pixels_per_token: int | None = None


@dataclass(frozen=True)
class Packed:
    """The weights of a checkpoint that are quantized and stay so: their number, and their bytes with the scales."""

    elements: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class Architecture:
    """A model's modules. Unless it is `exact`, names may lack a prefix, and kinds and shapes may be guesses."""

    model_type: str
    modules: tuple[Module, ...]
    decoder: Decoder
    tower: Tower | None = None
    origin: Origin = "config"
    exact: bool = True
    packed: Packed | None = None

    @cached_property
    def tensors(self) -> int:
        return sum(len(module.shapes) - module.tied for module in self.modules)

    @cached_property
    def elements(self) -> int:
        return sum(module.own_elements for module in self.modules)

    @cached_property
    def elements_without_head(self) -> int:
        """The size as a sequence classifier, which has no output head over the vocabulary."""
        return sum(module.own_elements for module in self.modules if module.kind != "head")

    def frozen_bytes(self, width: int, *, head: bool = True) -> int:
        """The size of a frozen copy, with `width` bytes for each weight that is not quantized."""
        elements, packed = self.elements if head else self.elements_without_head, self.packed or Packed(0, 0)
        return max(0, elements - packed.elements) * width + packed.nbytes

    @cached_property
    def vision_elements(self) -> int:
        return sum(module.own_elements for module in self.modules if module.vision)

    @cached_property
    def linear_elements(self) -> int:
        """The weights that are quantized, or that bitsandbytes would: not the embeddings, the head or fused experts."""
        if self.packed:
            return self.packed.elements
        return sum(math.prod(m.shapes["weight"]) for m in self.modules if m.kind == "linear" and not m.tied)

    @cached_property
    def token_modules(self) -> list[Module]:
        """The modules with a row for each token: the token embeddings, and the head."""
        embeddings = {f"{m.name}.weight": m for m in self.modules if m.kind == "embedding" and not m.vision}
        name = token_embeddings_of(embeddings) or max(embeddings, key=lambda n: embeddings[n].elements, default=None)
        return [*([embeddings[name]] if name else []), *(module for module in self.modules if module.kind == "head")]

    @cached_property
    def vocabulary_elements(self) -> int:
        """The embeddings and, unless it is tied to them, the head."""
        return sum(module.own_elements for module in self.token_modules)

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
        fault = UnknownArchitecture if value is None else DamagedConfig
        raise fault(f"its config.json has no usable `{key}`")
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
        raise DamagedConfig(f"its config.json has no usable `{key}`")
    return value
