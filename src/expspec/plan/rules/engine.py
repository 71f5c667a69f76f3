"""Checks for settings that FSDP2 or DeepSpeed do not support, or would silently change."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.models.adapters import adapter_of
from expspec.plan.batch import ranks
from expspec.plan.context import ValidationContext, check
from expspec.plan.engine import ZERO_STAGES, keeps_head_in_root, steps_with_bitsandbytes
from expspec.plan.hardware.toolchain import has_fused_head
from expspec.plan.trl_release import trl_in_use

ENGINE_KEEPS_CONTRACT = Rule(
    "engine-keeps-contract",
    reason="The distributed strategy is not part of the experiment, so it must not change the optimizer or the "
    "starting weights.",
    fix="Choose another `target.strategy`.",
)


def head_not_averaged() -> Finding:
    message = (
        "Under FSDP2, TRL does not average the gradient of this model's output head: each rank updates its shard of "
        "the head from its own rows only."
    )
    fix = "Set `target.average_head_gradient: true`, to get the update that DDP makes."
    return ENGINE_KEEPS_CONTRACT.warn(message, fix=fix, field="target.strategy")


@check
def head_gradient_averaged(context: ValidationContext) -> Iterator[Finding]:
    """The two cases that are known before the queue. The job looks at its live model instead."""
    spec, model = context.spec, context.inputs.models.get("model")
    if spec.target.strategy != "fsdp2" or ranks(spec) == 1 or keeps_head_in_root(spec) or context.compiled_batch:
        return
    if (architecture := model.exact_architecture if model else None) is None:
        return
    trained = adapter_of(architecture, spec.lora).whole if spec.lora else architecture.modules
    trains_own_head = any(module.kind == "head" and not module.tied for module in trained)
    if trains_own_head and (spec.lora or architecture.tower) and has_fused_head(spec, trl_in_use(spec)):
        yield head_not_averaged()


@check
def engine_keeps_contract(context: ValidationContext) -> Iterator[Finding]:
    spec, strategy, optimizer = context.spec, context.spec.target.strategy, context.spec.train.optimizer
    if strategy != "ddp" and optimizer == "adafactor":
        message = f"Adafactor keeps statistics by row and column, and {strategy} gives it only shards of each matrix."
        yield ENGINE_KEEPS_CONTRACT.fail(message, fix="Use `strategy: ddp`, or AdamW.", field="train.optimizer")
    if strategy == "fsdp2" and steps_with_bitsandbytes(spec):
        message = f"`{optimizer}` comes from bitsandbytes, whose optimizers cannot step FSDP2's sharded tensors."
        fix = "Use `strategy: zero3`, or `adamw_torch_fused`."
        yield ENGINE_KEEPS_CONTRACT.fail(message, fix=fix, field="train.optimizer")
    model = context.inputs.models.get("model")
    stored = model and (model.config.get("dtype") or model.config.get("torch_dtype"))
    if strategy in ZERO_STAGES and stored == "float32" and spec.train.precision.endswith("-mixed") and not spec.lora:
        message = (
            "The model is stored in fp32, and DeepSpeed rounds it to 16 bits before it makes its fp32 copy. "
            "That erases small updates from an earlier stage of training."
        )
        yield ENGINE_KEEPS_CONTRACT.warn(message, fix="Use `strategy: fsdp2`.", field="target.strategy")
