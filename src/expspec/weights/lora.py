"""Reading a PEFT LoRA adapter: its modules, their scales, and the weight delta scale·B·A of each."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from expspec.models.names import unwrapped
from expspec.weights.change import Change
from expspec.weights.folder import ADAPTER, ADAPTER_CONFIG, read_headers, read_json
from expspec.weights.header import TensorInfo, damage
from expspec.weights.stream import BLOCK, Progress, in_threads, read_values

_KEY = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(?P<adapter>\.(?!weight$|bias$)[^.]+)?(?:\.weight|(?P<bias>\.bias))?"
)
_PREFIX = "base_model.model."
_STARTS_AT_ZERO = (True, "gaussian", "eva", "mica", "nora")


@dataclass(frozen=True)
class Module:
    """One adapted layer. `transposed`: the base stores (in, out), as embeddings and GPT-2's Conv1D do.

    `experts` is set where the target is a bare parameter, such as the stacked experts of a mixture.
    """

    name: str
    a: TensorInfo
    b: TensorInfo
    scale: float
    transposed: bool
    bias: TensorInfo | None = None
    magnitude: TensorInfo | None = None
    experts: int | None = None

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that it adapts."""
        shape = (self.b.shape[0], *self.a.shape[1:])
        return shape[::-1] if self.transposed else shape

    @property
    def elements(self) -> int:
        return math.prod(self.shape) * (self.experts or 1)

    def factors(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """(left, right) whose product is the change, as rows of the base's weight: one pair, or one per expert."""
        experts = self.experts or 1
        rank = self.a.shape[0] // experts
        a = read_values(self.a).astype(np.float32, copy=False).reshape(experts, rank, -1)
        b = read_values(self.b).astype(np.float32, copy=False).reshape(-1, rank, experts) * np.float32(self.scale)
        for expert in range(experts):
            left, right = (a[expert].T, b[:, :, expert].T) if self.transposed else (b[:, :, expert], a[expert])
            yield np.ascontiguousarray(left), np.ascontiguousarray(right)


@dataclass(frozen=True)
class Adapter:
    """A saved adapter. `whole` has the tensors saved in full (`modules_to_save`, biases), by name in the base."""

    folder: Path
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    modules: dict[str, Module]
    whole: dict[str, TensorInfo]

    @property
    def kind(self) -> str:
        return str(self.config.get("peft_type") or "LORA").upper()

    @property
    def initialisation(self) -> Any:
        return self.config.get("init_lora_weights", True)

    @property
    def starts_at_zero(self) -> bool:
        return self.initialisation in _STARTS_AT_ZERO


def is_lora_tensor(name: str) -> bool:
    return bool(_KEY.fullmatch(name))


def keeps_adapter_name(name: str) -> bool:
    """Whether the key is from a raw state dict (`lora_A.default.weight`), which PEFT would not load."""
    key = _KEY.fullmatch(name)
    return bool(key and key["adapter"])


def read_adapter(folder: Path) -> Adapter:
    """Read an adapter. Raises `RuleViolation` if its files are damaged or inconsistent."""
    tensors = read_headers(folder, adapter=True)
    config = read_json(folder / ADAPTER_CONFIG)
    adapter = Adapter(folder, config, tensors, {}, {})
    if empty := [name for name, tensor in tensors.items() if not tensor.elements]:
        raise damage(
            folder / ADAPTER,
            f"{len(empty):,} of {len(tensors):,} adapter tensors are empty, such as {empty[0]}: "
            "these are the placeholders of ZeRO-3, saved without gathering the weights.",
            fix="Save again with stage3_gather_16bit_weights_on_model_save, or recover them with zero_to_fp32.py.",
        )
    if adapter.kind != "LORA":
        return adapter
    parts: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, tensor in tensors.items():
        name = unwrapped(name).removeprefix(_PREFIX)
        if key := _KEY.fullmatch(name):
            place, label = parts[key["module"]], key["part"] + (key["bias"] or "")
        elif ".original_module." in name or _is_second_copy(tensor.name, tensors):
            continue
        else:
            place, label = adapter.whole, re.sub(r"\.(base_layer|modules_to_save(\.[^.]+(?=\.))?)\.", ".", name)
        if (other := place.setdefault(label, tensor)) is not tensor:
            raise damage(tensor.file, f"Duplicate tensor name: {other.name} and {tensor.name} are the same weight.")
    adapter.modules.update({name: _module(adapter, name, found) for name, found in parts.items()})
    return adapter


def _is_second_copy(name: str, tensors: dict[str, TensorInfo]) -> bool:
    """After the embeddings were resized, PEFT saves them under their wrapper's name too, and loads only the other."""
    return ".modules_to_save." in name and name.replace(".modules_to_save.", ".") in tensors


def _module(adapter: Adapter, name: str, parts: dict[str, TensorInfo]) -> Module:
    config, file = adapter.config, adapter.folder / ADAPTER
    prefix = "embedding_" if "embedding_A" in parts or "embedding_B" in parts else ""
    a, b = parts.get(f"{prefix}A"), parts.get(f"{prefix}B")
    if a is None or b is None:
        raise damage(file, f"The adapter lacks lora_{prefix}{'A' if a is None else 'B'} for {name}.")
    if min(len(a.shape), len(b.shape)) < 2 or b.elements != b.shape[0] * a.shape[0]:
        raise damage(file, f"B {list(b.shape)} and A {list(a.shape)} of {name} cannot be multiplied.")
    if not prefix and adapter.initialisation != "mica" and not read_values(a).any():
        raise damage(file, f"lora_A of {name} is all zeros, which is never its initial value: a write was cut short.")
    bare = _is_parameter(config, name)
    rank = _setting(adapter, name, "r", "rank_pattern")
    experts = None
    if bare:
        rank = rank if a.shape[0] % rank == 0 else a.shape[0]
        experts = int(a.shape[0] // rank)
    elif rank != a.shape[0]:
        message = f"{ADAPTER_CONFIG} gives {name} rank {rank:g}, but its saved rank is {a.shape[0]}."
        raise damage(adapter.folder / ADAPTER_CONFIG, message, fix="Use the config that was saved with these weights.")
    alpha = _setting(adapter, name, "lora_alpha", "alpha_pattern")
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    # PEFT corrects fan_in_fan_out layer by layer: an output head is never a Conv1D.
    conv1d = bool(config.get("fan_in_fan_out")) and not name.endswith(("lm_head", "score")) and len(a.shape) == 2
    return Module(
        name, a, b, scale, bool(prefix) or conv1d, parts.get("B.bias"), parts.get("magnitude_vector"), experts
    )


def _is_parameter(config: dict[str, Any], name: str) -> bool:
    targets = config.get("target_parameters")
    owner = "." + name.replace(".base_layer", "")
    owners = [str(target).rpartition(".")[0] for target in targets] if isinstance(targets, list) else []
    return any(owner.endswith(f".{target}") if target else owner.endswith(".experts") for target in owners)


def _setting(adapter: Adapter, name: str, key: str, pattern_key: str) -> float:
    """A module's rank or alpha. As in PEFT, the first pattern that matches the end of its name applies."""
    path = adapter.folder / ADAPTER_CONFIG
    patterns = adapter.config.get(pattern_key) or {}
    invalid = f"{pattern_key} in {ADAPTER_CONFIG} does not map regular expressions to numbers."
    if not isinstance(patterns, dict):
        raise damage(path, invalid)
    try:
        matching = (value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", name))
        value = next(matching, adapter.config.get(key, 8))
    except re.error:
        raise damage(path, invalid) from None
    if type(value) not in (int, float) or not abs(value) < 2**31 or (key == "r" and (value < 1 or value % 1)):
        raise damage(path, f"{ADAPTER_CONFIG} gives {name} no valid {key}: {value!r}.")
    return float(value)


def module_changes(pairs: Sequence[tuple[Module, Module | None]], progress: Progress | None = None) -> list[Change]:
    """For each (module, the module that training started from), the change of scale·B·A."""
    return in_threads(lambda pair: _module_change(*pair), pairs, [new.elements for new, _ in pairs], progress)


def _module_change(new: Module, start: Module | None) -> Change:
    change = Change(new.elements)
    stored = (tensor for tensor in (new.a, new.b, new.bias, new.magnitude) if tensor)
    change.nonfinite = sum(int(np.count_nonzero(~np.isfinite(read_values(tensor)))) for tensor in stored)
    earlier = start.factors() if start else iter(())
    for left, right in new.factors():
        before = next(earlier, None)
        if before is None and not (left.any() and right.any()):
            continue
        if before is not None and np.array_equal(left, before[0]) and np.array_equal(right, before[1]):
            continue
        for rows in row_blocks(len(left), right.shape[1]):
            product = left[rows] @ right
            if before is not None:
                product -= before[0][rows] @ before[1]
            change.add(product.ravel())
    return change


def row_blocks(rows: int, columns: int) -> Iterator[slice]:
    step = max(1, BLOCK // 8 // max(1, columns))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
