"""Checks that a bitsandbytes optimizer is not given a tensor that is too large for its kernels."""

import math
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.models.adapters import Adapter, adapter_of
from expspec.models.layout import Architecture, UnknownArchitecture
from expspec.plan.batch import ranks
from expspec.plan.context import ValidationContext, check
from expspec.plan.engine import steps_with_bitsandbytes
from expspec.plan.hardware.memory import ZERO3_GROUP
from expspec.plan.hardware.workload import models_of

OPTIMIZER_TAKES_TENSORS = Rule(
    "optimizer-takes-tensor-size",
    reason="bitsandbytes passes a tensor's size to its GPU kernels as a 32-bit integer. From 2³¹ elements the size "
    "overflows, and the step crashes or silently updates only part of the tensor.",
    fix="Use `train.optimizer: adamw_torch_fused`.",
)

MOST_ELEMENTS = 2**31 - 1
_FIELD = "train.optimizer"


@check
def optimizer_takes_tensor_size(context: ValidationContext) -> Iterator[Finding]:
    spec, world = context.spec, ranks(context.spec)
    strategy, optimizer = spec.target.strategy, spec.train.optimizer
    if not steps_with_bitsandbytes(spec) or spec.target.device == "cpu" or strategy == "fsdp2":
        return  # `engine-keeps-contract` refuses these optimizers under FSDP2 at any size
    try:
        model = models_of(context.inputs).trained if "model" in context.inputs.models else None
    except UnknownArchitecture:
        model = None
    if model is None:
        yield OPTIMIZER_TAKES_TENSORS.deferred("The sizes of the model's tensors are not known.", field=_FIELD)
        return
    tower_frozen = bool(spec.vision and spec.vision.tower == "frozen")
    name, largest, group = _trained(model, adapter_of(model, spec.lora) if spec.lora else None, tower_frozen)
    fix = OPTIMIZER_TAKES_TENSORS.fix
    if strategy == "zero2":
        size, what = -(-group // world), "ZeRO-2 gives the optimizer each GPU's share of the weights as one tensor of"
        fix = f"Use `strategy: zero3`, at least {-(-group // MOST_ELEMENTS)} GPUs, or `adamw_torch_fused`."
    elif strategy == "zero3":
        size, what = -(-largest // world), f"Each GPU's share of `{name}` has"
        fix = "Use more GPUs, or `train.optimizer: adamw_torch_fused`."
    else:
        size, what = largest, f"`{name}` has"
    limit = f"`{optimizer}` comes from bitsandbytes, which can step at most {MOST_ELEMENTS:,}"
    details = {"field": _FIELD, "expected": MOST_ELEMENTS, "observed": size}
    if size > MOST_ELEMENTS:
        yield OPTIMIZER_TAKES_TENSORS.fail(f"{what} {size:,} elements. {limit}.", fix=fix, **details)
    elif strategy == "zero3" and min(group / world, ZERO3_GROUP + size) > MOST_ELEMENTS:
        message = f"{what} {size:,} elements, and ZeRO-3 joins it with up to {ZERO3_GROUP:,.0f} more. {limit}."
        yield OPTIMIZER_TAKES_TENSORS.warn(message, fix=fix, **details)
    else:
        yield OPTIMIZER_TAKES_TENSORS.ok("bitsandbytes can step every tensor that it is given.", field=_FIELD)


def _trained(model: Architecture, adapter: Adapter | None, tower_frozen: bool) -> tuple[str, int, int]:
    """The largest tensor that is trained in full, its size, and the size of the optimizer's largest group.

    Biases and norms are in a group of their own, without weight decay.
    """
    modules = adapter.whole if adapter else [module for module in model.modules if not module.tied]
    sizes = {
        f"{module.name}.{tensor}": math.prod(shape)
        for module in modules
        for tensor, shape in module.shapes.items()
        if len(shape) > 1 and not (tower_frozen and module.vision)
    }
    pairs = adapter.elements - sum(module.elements for module in adapter.whole) if adapter else 0
    name = max(sizes, key=sizes.__getitem__, default="")
    return name, sizes.get(name, 0), sum(sizes.values()) + pairs
