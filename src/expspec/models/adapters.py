"""Which modules PEFT would adapt, and how large the adapter is."""

import functools
import math
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from expspec.models.kinds import expert_names
from expspec.models.layout import Architecture, Module

ALL_LINEAR = "all-linear"
ADAPTABLE = ("linear", "embedding", "convolution")

_LONG_NAMES = (
    "model.layers.31.post_attention_layernorm",
    "model.language_model.layers.63.mlp.shared_expert.down_proj",
    "model.vision_tower.vision_model.encoder.layers.26.self_attn.out_proj",
    "model.visual.deepstack_merger_list.2.linear_fc1",
)

# PEFT refuses these modules in these model types, whose fused kernels would bypass the adapter.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_MAMBA_MODULES = (".out_proj", ".conv1d")


class LoraSettings(Protocol):
    """The fields of a spec's `lora` section that decide the adapter's shape."""

    rank: int
    targets: tuple[str, ...]
    train_fully: tuple[str, ...]
    dora: bool

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Adapter:
    """The LoRA adapter that a `lora` section gives a model.

    `modules` get a low-rank pair. `stacked` are the expert projections and routers that get one under their
    pre-stacking names. `whole` are copied and trained in full. `unsupported` are matched but cannot be adapted.
    """

    rank: int
    modules: tuple[Module, ...]
    stacked: tuple[Module, ...]
    whole: tuple[Module, ...]
    unsupported: tuple[str, ...]
    dora: bool = False

    @functools.cached_property
    def elements(self) -> int:
        pairs = sum(self._elements_of(module) for module in (*self.modules, *self.stacked))
        return pairs + sum(module.elements for module in self.whole)

    @functools.cached_property
    def vision_elements(self) -> int:
        pairs = sum(self._elements_of(module) for module in self.modules if module.vision)
        return pairs + sum(module.elements for module in self.whole if module.vision)

    @functools.cached_property
    def input_width(self) -> int:
        """The summed input width of the language model's adapted layers, which the backward pass must keep."""
        return sum(m.shapes["weight"][1] for m in self.modules if m.kind == "linear" and not m.vision)

    @functools.cached_property
    def trains_head(self) -> bool:
        return any(module.kind == "head" for module in self.whole)

    def _elements_of(self, module: Module) -> int:
        """The elements of A and B, and of DoRA's magnitude for each output."""
        return self.rank * _pair_width(module) + (module.shapes["weight"][0] if self.dora else 0)


def _pair_width(module: Module) -> int:
    """The elements of A and B for each unit of rank."""
    shape = module.shapes["weight"]
    if module.kind == "experts":
        return shape[0] * (shape[1] + shape[2])
    return shape[0] + math.prod(shape[1:])


def lora_targets(lora: LoraSettings) -> str | list[str]:
    """PEFT's `target_modules`: a string for `all-linear` or a regular expression, else a list of name suffixes."""
    first = lora.targets[0]
    return first if len(lora.targets) == 1 and not re.fullmatch(r"[\w.]+", first) else list(lora.targets)


def is_all_linear(lora: LoraSettings) -> bool:
    return [target.lower() for target in lora.targets] == [ALL_LINEAR]


def matching(names: Iterable[str], targets: str | list[str]) -> list[str]:
    """The names that PEFT would match: a string is a regular expression for the full name, a list has suffixes."""
    if isinstance(targets, list):
        ends = tuple("." + target for target in targets)
        return [name for name in names if name.endswith(ends) or name in targets]
    try:
        return [] if backtracks(targets) else list(filter(re.compile(targets).fullmatch, names))
    except re.error:
        return []


@functools.lru_cache(maxsize=16)
def backtracks(pattern: str) -> bool:
    """Whether matching long module names takes over a second of CPU. Runs in a subprocess, so that it can time out."""
    if len(re.findall(r"[*+?{]", pattern)) < 2 and "|" not in pattern:
        return False
    source = (
        "import re, signal, sys; signal.setitimer(signal.ITIMER_VIRTUAL, 1)\n"
        "for name in sys.argv[2:]: re.fullmatch(sys.argv[1], name)"
    )
    command = [sys.executable, "-I", "-S", "-c", source, pattern.replace("\0", ""), *_LONG_NAMES]
    return subprocess.run(command, capture_output=True, check=False).returncode < 0


def with_parents(names: Iterable[str]) -> list[str]:
    """The modules of these names and every module that contains one."""
    found: dict[str, None] = {}
    for name in names:
        while name and name not in found:
            found[name] = None
            name = name.rpartition(".")[0]
    return list(found)


@functools.lru_cache(maxsize=16)
def adapter_of(architecture: Architecture, lora: LoraSettings, frozen: str | None = None) -> Adapter:
    """The adapter that PEFT would build. `frozen` is a regular expression for the modules to exclude."""
    by_name = {module.name: module for module in (*architecture.modules, *old_experts(architecture))}
    names = with_parents(by_name)
    saved = tuple(f"{name}." for name in matching(names, list(lora.train_fully)))
    whole = tuple(module for module in architecture.modules if f"{module.name}.".startswith(saved))
    stacked_kinds = ("experts", "router") if expert_names(architecture.model_type) else ()
    if is_all_linear(lora):
        chosen = [n for n, m in by_name.items() if m.kind == "linear" or _is_stacked(m, stacked_kinds)]
    else:
        chosen = matching(names, lora_targets(lora))
    chosen = [name for name in chosen if not (frozen and re.fullmatch(frozen, name))]
    modules, stacked, unsupported = [], [], []
    for name in (name for name in chosen if not f"{name}.".startswith(saved)):
        module = by_name.get(name)
        if module and module.kind in ADAPTABLE:
            modules.append(module)
        elif module and _is_stacked(module, stacked_kinds):
            stacked.append(module)
        else:
            unsupported.append(name)
    return Adapter(lora.rank, tuple(modules), tuple(stacked), whole, tuple(unsupported), lora.dora)


def _is_stacked(module: Module, kinds: tuple[str, ...]) -> bool:
    """Whether PEFT adapts it as a parameter: an expert projection under its old name, or a router named `gate`."""
    return (
        module.kind in kinds
        and "weight" in module.shapes
        and (module.kind != "router" or module.name.endswith(".gate"))
    )


def refused_by_peft(architecture: Architecture, module: Module) -> bool:
    return architecture.model_type in _MAMBA_TYPES and module.name.endswith(_MAMBA_MODULES)


def old_experts(architecture: Architecture) -> list[Module]:
    """The stacked projections under the names by which `lora.targets` reaches them.

    Gate and up share one pair of twice the rank, so each counts as the whole stacked tensor.
    """
    names = expert_names(architecture.model_type)
    return [
        Module(f"{module.name}.{name}", "experts", {"weight": module.shapes[tensor]})
        for module in architecture.modules
        if module.kind == "experts"
        for name, tensor in zip(names, ("gate_up_proj", "gate_up_proj", "down_proj"), strict=False)
        if len(module.shapes.get(tensor, ())) == 3
    ]
