"""What kind of layer a module is, for a model of which only the names and shapes of the tensors are known.

`tools/module_table.py` writes the table, which corrects the guess for the classes of transformers.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from expspec.models.layout import Kind, Module
from expspec.models.names import component

Shapes = Mapping[str, Sequence[int]]

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_EMBEDDING = re.compile(r"embed_(tokens\w*|in|positions)|\w*embeddings?|\w*_(emb|embed)|wte|wpe|shared")
_ROUTERS = ("gate", "router")


def numberless(name: str) -> str:
    """The name that a module has in every layer: `model.layers.#.mlp`."""
    return _NUMBER.sub("#", name)


def guessed_kind(name: str, shapes: Shapes) -> str:
    dimensions, leaf = len(shapes.get("weight", ())), name.rpartition(".")[2]
    if (kind := refined_kind(name, "other", shapes)) != "other":
        return kind
    if dimensions == 2:
        return "embedding" if _EMBEDDING.fullmatch(leaf) else "linear"
    return "convolution" if dimensions > 2 else "other"


def refined_kind(name: str, kind: str, shapes: Shapes) -> str:
    """Tell stacked experts and their routers from the `other` modules, which are of no class of torch."""
    if kind != "other":
        return kind
    leaf = name.rpartition(".")[2]
    stacked = [part for part, shape in shapes.items() if len(shape) == 3]
    if "expert" in leaf and stacked and ("weight" in stacked or "weight" not in shapes):
        return "experts"
    return "router" if leaf in _ROUTERS and len(shapes.get("weight", ())) == 2 else "other"


def module_of(name: str, kind: str, shapes: Shapes, tied: bool = False) -> Module:
    """A `transposed` module is GPT-2's Conv1D: a linear layer that stores its weight as (inputs, outputs)."""
    own = {part: tuple(shape) for part, shape in shapes.items()}
    if kind == "transposed":
        kind, own["weight"] = "linear", own["weight"][::-1]
    return Module(name, cast(Kind, kind), own, vision=is_encoder(numberless(name)), tied=tied)


@functools.lru_cache(maxsize=4096)
def is_encoder(name: str) -> bool:
    """Whether a module encodes images or audio, and so is idle on text."""
    return component(f"{name}.") in ("vision", "audio")


def class_facts(class_name: str) -> Mapping[str, Any]:
    """The table's `buffers`, `kinds`, `embeddings` and `tied` for a class, each only if it has any."""
    return dict(_table()["classes"].get(class_name, {}))


def expert_names(model_type: str) -> tuple[str, ...]:
    """The names by which PEFT adapts the gate, up and down projections of stacked experts; none if it does not."""
    return tuple(_table()["experts"].get(model_type, ()))


@functools.cache
def _table() -> dict[str, dict[str, Any]]:
    return dict(json.loads(Path(__file__).with_name("module_table.json").read_bytes()))
