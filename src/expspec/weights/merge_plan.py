"""The expected value of each tensor of a merged model. Used both to write a merge and to check one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from expspec.core.errors import RuleViolation
from expspec.core.rules import Rule
from expspec.core.text import display_path
from expspec.models.names import head_of, token_embeddings_of
from expspec.weights.dtypes import is_plain_float
from expspec.weights.header import TensorInfo
from expspec.weights.lora import Adapter, Module, row_blocks
from expspec.weights.pairing import Tensors, counterparts
from expspec.weights.stream import read_values

MERGEABLE = Rule(
    "adapter-mergeable",
    reason="Some variants of LoRA are not base + scale·B·A, and merging them as if they were gives a wrong model.",
    fix="Merge it with PEFT's merge_and_unload(), and audit the result against --base alone.",
)

_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)


@dataclass(frozen=True)
class TensorPlan:
    """How to compute one tensor of a merged model.

    `source` is the base's tensor, or the one that the adapter saved in its place. `dtype` is the base's. `module` adds
    its B·A to a weight, or its bias to a bias.
    """

    name: str
    dtype: str
    source: TensorInfo
    module: Module | None = None
    replaced: bool = False

    @property
    def touched(self) -> bool:
        return self.module is not None or self.replaced


@dataclass(frozen=True)
class Rows:
    """A block of rows of a planned tensor. Its value is `base + left @ right`, rescaled for DoRA."""

    start: int
    stop: int
    base: np.ndarray
    left: np.ndarray
    right: np.ndarray
    magnitude: np.ndarray | None = None

    def merged(self, base: np.ndarray | None = None) -> np.ndarray:
        values = (self.base if base is None else base) + self.left @ self.right
        if self.magnitude is not None:
            values *= (self.magnitude / np.linalg.norm(values, axis=1))[:, None]
        return values


def rows_of(plan: TensorPlan) -> Iterator[Rows]:
    source, module, magnitude = plan.source, plan.module, None
    height = source.shape[0] if source.shape else 1
    width = source.elements // max(1, height)
    if module is None:
        left, right = np.zeros((height, 1), np.float32), np.zeros((1, width), np.float32)
    elif module.bias and len(source.shape) == 1:
        left, right = read_values(module.bias)[:, None], np.full((1, 1), module.scale, np.float32)
    else:
        left, right = next(module.factors())
        magnitude = read_values(module.magnitude) if module.magnitude else None
    for rows in row_blocks(height, width):
        start, stop = rows.start * width, rows.stop * width
        base = read_values(source, start, stop).reshape(rows.stop - rows.start, width)
        yield Rows(start, stop, base, left[rows], right, None if magnitude is None else magnitude[rows])


def plan_merge(adapter: Adapter, base: Tensors, *, tied: bool) -> tuple[dict[str, TensorPlan], bool]:
    """Plan every tensor of the merge, and return whether the head stays tied. The adapter must fit the base.

    Raises `RuleViolation` for an adapter that cannot be merged.
    """
    _require_plain(adapter)
    plans = {name: TensorPlan(name, tensor.dtype, tensor) for name, tensor in base.items()}
    head, tokens = head_of(base), token_embeddings_of(base)
    added = head_of([*adapter.whole, *(module.weight for module in adapter.modules.values())])
    tied = tokens is not None and (tied or (head is None and added is not None))
    if tied and tokens and head is None:
        head = _head_name(tokens)
        plans[head] = replace(plans[tokens], name=head)
    named = {name: replace(plan.source, name=name) for name, plan in plans.items()}
    origins = counterparts(adapter.whole, named)
    for name, tensor in adapter.whole.items():
        old = origins.get(name, replace(tensor, name=name))
        plans[old.name] = TensorPlan(old.name, old.dtype, tensor, replaced=True)
    for suffix in ("weight", "bias"):
        modules = {f"{m.name}.{suffix}": m for m in adapter.modules.values() if suffix == "weight" or m.bias}
        targets = counterparts(modules, named)
        for name, module in modules.items():
            if name not in targets or (suffix == "bias" and module.bias and module.bias.shape != targets[name].shape):
                raise _violation(adapter, f"The adapter adds to {name}, which the base does not have.")
            plans[targets[name].name] = replace(plans[targets[name].name], module=module)
    for plan in plans.values():
        if plan.touched and not is_plain_float(plan.dtype):
            message = f"The base's {plan.name} is quantised ({plan.dtype}), so nothing can be added to it exactly."
            raise _violation(adapter, message, fix="Use the base as it was before quantisation.")
    if tied and tokens and head:
        tied = _stays_tied(plans, tokens, head, adapter)
        if tied and head not in base:
            del plans[head]
    return plans, tied


def _stays_tied(plans: dict[str, TensorPlan], tokens: str, head: str, adapter: Adapter) -> bool:
    """Whether the head can stay tied. An adapter on only one of two tied weights forces the merge to untie them."""
    first, second = plans[tokens], plans[head]
    if not (first.touched or second.touched):
        return True
    if adapter.config.get("ensure_weight_tying") and first.touched:
        plans[head] = replace(first, name=head)
        return True
    if first.source.shape != second.source.shape:
        resized = first if first.replaced else second
        for plan in (first, second):
            plans[plan.name] = replace(plan, source=resized.source, replaced=True)
    first, second = plans[tokens], plans[head]
    if first.module or second.module:
        return False
    return all(np.array_equal(a.base, b.base) for a, b in zip(rows_of(first), rows_of(second), strict=True))


def _head_name(tokens: str) -> str:
    if tokens.endswith("embed_in.weight"):
        return "embed_out.weight"
    return "language_model.lm_head.weight" if tokens.startswith("language_model.model.") else "lm_head.weight"


def _require_plain(adapter: Adapter) -> None:
    if not adapter.modules:
        raise _violation(adapter, f"This {adapter.kind} adapter has no LoRA modules to merge.")
    if variant := next((key for key in _VARIANTS if adapter.config.get(key)), None):
        raise _violation(adapter, f"The adapter was made with {variant}, which is not base + scale·B·A.")
    if not adapter.starts_at_zero and adapter.initialisation not in (False, "orthogonal"):
        raise _violation(adapter, f"With init_lora_weights={adapter.initialisation!r}, PEFT rewrites the base as well.")
    for module in adapter.modules.values():
        if module.experts is not None:
            raise _violation(
                adapter, f"{module.name} is a bare parameter (target_parameters), such as stacked experts."
            )
        if module.magnitude and (module.transposed or module.magnitude.shape != module.shape[:1]):
            raise _violation(adapter, f"DoRA is merged on linear layers only, and {module.name} is not one.")
    if stray := next((name for name in adapter.whole if "lora_" in name), None):
        raise _violation(adapter, f"The adapter holds {stray}, which plain LoRA does not have.")


def _violation(adapter: Adapter, message: str, fix: str = MERGEABLE.fix) -> RuleViolation:
    return RuleViolation(MERGEABLE.fail(message, file=display_path(adapter.folder), fix=fix))
