"""Whether the job will have the kernels that transformers uses for linear attention if they are installed."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.plan.context import ValidationContext, check
from expspec.plan.linear_attention import FLA, FLA_VERSION, linear_layers, needs_kernels
from expspec.plan.requirements import installed, needed

LINEAR_ATTENTION_KERNELS = Rule(
    "linear-attention-kernels",
    reason="Without flash-linear-attention, transformers computes Gated DeltaNet layers in plain PyTorch, with a "
    "Python loop over every 64 tokens. That is correct but much slower, and it cannot keep packed rows apart.",
    fix=f"Add `stack: {{{FLA}: {FLA_VERSION}}}`, so that the bundle installs it.",
)


@check
def linear_attention_kernels(context: ValidationContext) -> Iterator[Finding]:
    spec, inputs = context.spec, context.inputs
    if not (count := linear_layers(inputs)) or context.is_under_way:
        return
    layers = pluralize(count, "linear-attention layer")
    if spec.target.device == "cpu":
        if needs_kernels(spec, inputs):
            field = "trl.padding_free" if spec.trl.get("padding_free") else "sft.packing"
            message = f"The model's {layers} can keep packed rows apart only with kernels that need a GPU."
            yield LINEAR_ATTENTION_KERNELS.fail(message, fix=f"Remove `{field}`, or train on a GPU.", field=field)
    elif {FLA, "fla-core"} & needed(spec, inputs).keys() or installed(["fla-core"])["fla-core"]:
        yield LINEAR_ATTENTION_KERNELS.ok(f"The model's {layers} can use {FLA}.", field="model")
    else:
        message = f"The model's {layers} will run in plain PyTorch, which is much slower, unless the job has {FLA}."
        yield LINEAR_ATTENTION_KERNELS.warn(message, field="model")
