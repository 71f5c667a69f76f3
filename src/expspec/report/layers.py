"""The heat map of weight change by layer, from the per-tensor statistics of `verify`."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from expspec.models.names import canonical
from expspec.verify.weights.evidence import share

_IN_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<layer>[0-9]{1,4})\.(?P<module>.+)")
MAX_LAYER_LABELS = 24

Tensor = Mapping[str, Any]


@dataclass(frozen=True)
class Cell:
    """One module of one layer. `state` is changed, equal, broken or absent; `shade` is 1 for the largest change."""

    state: str
    shade: float = 0
    caption: str = ""


@dataclass(frozen=True)
class Grid:
    """One stack of layers: a row for each kind of module, a column for each layer."""

    title: str
    columns: Sequence[str]
    rows: Mapping[str, Sequence[Cell]]


def grids(tensors: Mapping[str, Tensor]) -> tuple[list[Grid], float]:
    """The grids, and the root mean square change of the darkest cell. A layer's experts share a cell."""
    stacks: dict[str, dict[tuple[str, int], list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for name, tensor in tensors.items():
        name = re.sub(r"\.(weight|bias)$", "", canonical(name))
        if place := _IN_LAYER.fullmatch(name):
            module = re.sub(r"\.\d+\.", ".*.", place["module"])
            stacks[place["stack"]][module, int(place["layer"])].append(tensor)
        else:
            stacks[""][name, 0].append(tensor)
    largest = max((_rms(cell) for stack in stacks.values() for cell in stack.values()), default=0.0)
    found = []
    for title in sorted(stacks, key=lambda title: (not title, title)):
        stack = stacks[title]
        layers = sorted({layer for _, layer in stack})
        rows = {
            module: [
                _cell(f"{title}.{layer}.{module}" if title else module, stack.get((module, layer)), largest)
                for layer in layers
            ]
            for module in sorted({module for module, _ in stack})
        }
        every = math.ceil(len(layers) / MAX_LAYER_LABELS)
        columns = [str(layer) if title and index % every == 0 else "" for index, layer in enumerate(layers)]
        found.append(Grid(title or "outside the layers", columns, rows))
    return found, largest


def _rms(tensors: Sequence[Tensor]) -> float:
    elements = sum(tensor["elements"] for tensor in tensors)
    size = math.hypot(*(float(tensor["l2"]) for tensor in tensors))
    return size / math.sqrt(elements) if elements and math.isfinite(size) else 0.0


def _cell(name: str, tensors: Sequence[Tensor] | None, largest: float) -> Cell:
    if not tensors:
        return Cell("absent")
    elements, changed, broken = (sum(t[key] for t in tensors) for key in ("elements", "changed_elements", "nonfinite"))
    if broken:
        return Cell("broken", caption=f"{name}: {broken:,} elements are not finite")
    if not changed:
        return Cell("equal", caption=f"{name}: unchanged")
    caption = f"{name}: RMS {_rms(tensors):.3g}, {share(changed, elements)} of elements changed"
    return Cell("changed", round(0.12 + 0.88 * _rms(tensors) / (largest or 1), 2), caption)
