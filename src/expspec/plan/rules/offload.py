"""Checks that the engine can offload what `target.cpu_offload` asks for."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.context import ValidationContext, check
from expspec.plan.engine import OFFLOADS, ZERO_STAGES, steps_with_bitsandbytes
from expspec.spec.model import Spec

OFFLOAD_SUPPORTED = Rule(
    "offload-supported",
    reason="CPU offload is a feature of FSDP2 and DeepSpeed. Each offloads certain parts only, and the optimizer then "
    "runs on the CPU.",
    fix="Use `cpu_offload: optimizer` with `zero2` or `zero3`, or `cpu_offload: all` with `fsdp2` or `zero3`.",
)

_FIELD = "target.cpu_offload"
_OFFLOADED = {"optimizer": "the optimizer and the gradients", "all": "the weights, the gradients and the optimizer"}
_CANNOT = {
    "ddp": "DDP cannot offload anything. The other strategies can, also on a single GPU.",
    "fsdp2": "FSDP2 cannot offload the optimizer without the weights.",
    "zero2": "ZeRO-2 keeps the weights on the GPU.",
}


@check
def offload_supported(context: ValidationContext) -> Iterator[Finding]:
    target = context.spec.target
    if target.cpu_offload == "none":
        return
    if obstacles := list(_obstacles(context.spec)):
        yield from (OFFLOAD_SUPPORTED.fail(message, fix=fix, field=_FIELD) for message, fix in obstacles)
    else:
        yield OFFLOAD_SUPPORTED.ok(f"{target.strategy} keeps {_OFFLOADED[target.cpu_offload]} in RAM.", field=_FIELD)


def _obstacles(spec: Spec) -> Iterator[tuple[str, str]]:
    target, train = spec.target, spec.train
    if target.cpu_offload not in OFFLOADS[target.strategy]:
        yield _CANNOT[target.strategy], OFFLOAD_SUPPORTED.fix
    if steps_with_bitsandbytes(spec):
        yield (
            f"An offloaded optimizer runs on the CPU, and `{train.optimizer}` is bitsandbytes' optimizer for GPUs.",
            "Use `train.optimizer: adamw_torch_fused`, or do not offload.",
        )
    if target.strategy in ZERO_STAGES and train.precision == "bf16":
        yield (
            "In pure `bf16`, DeepSpeed offloads only with its own Adam, which is not the spec's optimizer.",
            "Use `precision: bf16-mixed`, or `strategy: fsdp2` with `cpu_offload: all`.",
        )
