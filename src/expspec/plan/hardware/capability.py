"""Which number formats and attention kernels a GPU's compute capability allows."""

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.plan.hardware.gpus import Gpu

PRECISION_SUPPORTED = Rule(
    "precision-supported",
    reason="bf16, TF32, FP8 and FlashAttention each need a recent GPU. On an older one the job fails at startup.",
    fix="Choose a precision and an attention kernel that the GPU supports, or a newer GPU.",
)

AMPERE = (8, 0)
ADA = (8, 9)
HOPPER = (9, 0)
AMD_WITH_FP8 = ((9, 4), (9, 5), (12, 0))


def lacks(gpu: Gpu, what: str, needed: tuple[int, int]) -> str:
    return f"{what} needs compute capability {needed[0]}.{needed[1]}, and the {gpu.name} has {gpu.capability_text}."


def judge_bf16(gpu: Gpu, field: str, fix: str) -> Finding:
    if gpu.capability < AMPERE:
        return PRECISION_SUPPORTED.fail(lacks(gpu, "bf16", AMPERE), fix=fix, field=field)
    return PRECISION_SUPPORTED.ok(f"The {gpu.name} computes in bf16.", field=field)


def judge_fp8(gpu: Gpu, field: str) -> Finding:
    """Check FP8 support in vLLM. Ampere can store the weights in FP8 but computes in 16 bits, so it gets a warning."""
    if gpu.is_amd and gpu.capability not in AMD_WITH_FP8:
        message = f"The {gpu.name} has no FP8 arithmetic."
        return PRECISION_SUPPORTED.warn(message, fix="Leave FP8 out, or use an MI300 or newer.", field=field)
    if gpu.capability >= ADA:
        return PRECISION_SUPPORTED.ok(f"The {gpu.name} computes in FP8.", field=field)
    fix = "Leave FP8 out, or use an L4, L40S, H100 or newer."
    message = lacks(gpu, "FP8 arithmetic", ADA)
    if gpu.capability >= AMPERE:
        message += " vLLM will store the weights in FP8 and compute in 16 bits."
        return PRECISION_SUPPORTED.warn(message, fix=fix, field=field)
    return PRECISION_SUPPORTED.fail(message, fix=fix, field=field)
