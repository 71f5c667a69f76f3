"""Checks that the GPU and the model support the precision, attention kernel, parallelism and sequence length."""

import math
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.models.architectures import context_length, dimension, head_counts, quantization
from expspec.plan.context import ValidationContext, check
from expspec.plan.hardware.capability import AMPERE, HOPPER, PRECISION_SUPPORTED, judge_bf16, judge_fp8, lacks
from expspec.plan.hardware.gpus import Gpu, gpu_of, suggestion
from expspec.plan.hardware.lengths import longest_input
from expspec.plan.methods.base import CONTEXT_HOLDS as CONTEXT_HOLDS
from expspec.spec.model import Spec

DEVICE_KNOWN = Rule(
    "device-known",
    reason="The memory estimate, the supported precisions and the scheduler request all depend on the GPU type.",
    fix="Use a known GPU name, or describe yours: `target.gpu: {memory_gib: 48, compute_capability: 8.9}`.",
)
UPDATE_SURVIVES = Rule(
    "update-survives-rounding",
    reason="bf16 has 8 bits of precision. An update smaller than half the gap to the next bf16 value is rounded away.",
    fix="Use `precision: bf16-mixed`, which keeps the trainable weights in fp32.",
)
HEADS_SPLIT = Rule(
    "heads-split-evenly",
    reason="Tensor and sequence parallelism give each GPU a whole number of attention heads.",
    fix="Choose a degree of parallelism that divides the model's heads.",
)

# An Adam step is about as large as the learning rate, and half the gap between bf16 numbers is on average 1/369 of
# their size. So a weight moves if it is below 369 times the rate; weights are taken as normal, with this deviation.
HALF_GAPS_PER_WEIGHT = 369
WEIGHT_DEVIATION = 0.02
TOO_FEW_MOVE = 0.01
FEW_MOVE = 0.25

_NO_CONFIG = "The model's config.json is not available; the job checks {}."
_DESCRIBE = (
    "Check the name in docs/gpus.md, or describe the GPU: `target.gpu: {memory_gib: 48, compute_capability: 8.9}`. "
    "`nvidia-smi --query-gpu=memory.total,compute_cap --format=csv` prints both figures."
)
# Their activations exceed fp16's range.
_OVERFLOWS_FP16 = ("gemma3", "gemma3_text")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@check
def device_known(context: ValidationContext) -> Iterator[Finding]:
    target, gpu = context.spec.target, gpu_of(context.spec)
    if gpu:
        kind = "is an AMD GPU" if gpu.is_amd else f"has compute capability {gpu.capability_text}"
        yield DEVICE_KNOWN.ok(f"The {gpu.name} {kind}.", field="target.device")
        if gpu.mig and (target.nodes > 1 or target.devices_per_node > 1):
            message = "MIG slices are isolated from each other, and NCCL may refuse to connect several of them."
            yield DEVICE_KNOWN.warn(message, fix="Train on one slice, or on whole GPUs.", field="target.device")
    elif target.device == "cpu":
        if target.gpu:
            yield DEVICE_KNOWN.warn("`target.gpu` does nothing on a CPU.", fix="Remove it.", field="target.gpu")
    elif target.gpu:
        missing = [f"`{name}`" for name in ("memory_gib", "compute_capability") if getattr(target.gpu, name) is None]
        message = f"{target.device} is not a known GPU, so `target.gpu` needs {join_words(missing, 'and')}."
        yield DEVICE_KNOWN.fail(message, field="target.gpu")
    else:
        message, fix = f"{target.device} is not a known GPU.", _DESCRIBE
        if likely := suggestion(target.device):
            fix = f"Write `device: {likely}`, and give the number of devices as `devices_per_node`."
        elif not any(map(str.isdigit, target.device)):
            fix = "Name the GPU's model, such as `H100` or `RTX4090`, as `nvidia-smi -L` prints it."
        yield DEVICE_KNOWN.fail(message, fix=fix, field="target.device", observed=target.device)


@check
def precision_supported(context: ValidationContext) -> Iterator[Finding]:
    spec, gpu = context.spec, gpu_of(context.spec)
    precision, field = spec.train.precision, "train.precision"
    if spec.target.device == "cpu" and precision == "fp16-mixed":
        message = "On a CPU, accelerate ignores `fp16-mixed`: it neither casts nor scales the loss."
        yield PRECISION_SUPPORTED.warn(message, fix="Use `fp32` or `bf16-mixed` there.", field=field)
    model = context.inputs.models.get("model")
    overflows = model is not None and model.config.get("model_type") in _OVERFLOWS_FP16
    if gpu and precision.startswith("bf16"):
        instead = "`precision: fp32`" if overflows else "`precision: fp16-mixed` or `fp32`"
        yield judge_bf16(gpu, field, f"Use {instead}, or a newer GPU.")
    elif gpu and overflows and precision == "fp16-mixed":
        instead = "bf16-mixed" if gpu.capability >= AMPERE else "fp32"
        message = "Gemma 3's activations are known to overflow fp16, which makes the loss NaN."
        yield PRECISION_SUPPORTED.warn(message, fix=f"Use `precision: {instead}`.", field=field)
    elif gpu:
        yield PRECISION_SUPPORTED.ok(f"The {gpu.name} computes in {precision[:4]}.", field=field)
    if spec.trl.get("tf32") and (spec.target.device == "cpu" or (gpu and gpu.capability < AMPERE)):
        message = lacks(gpu, "TF32", AMPERE) if gpu else "TF32 needs a GPU."
        yield PRECISION_SUPPORTED.fail(message, fix="Remove `tf32`.", field="trl.tf32")
    has_experts = model is not None and any(dimension(model.config, key) for key in _EXPERT_COUNTS)
    if gpu and has_experts and precision.endswith("-mixed") and spec.target.strategy == "ddp" and not spec.lora:
        message = "Under DDP the experts compute in fp32, since autocast skips their grouped product. That is slow."
        fix = "Use `strategy: fsdp2` or `zero2`, which cast the weights to 16 bits."
        yield PRECISION_SUPPORTED.warn(message, fix=fix, field="target.strategy")
    if gpu and spec.target.vllm and model and quantization(model.config) == "fp8":
        yield judge_fp8(gpu, "model")
    if problem := _flash_attention_problem(spec, gpu):
        yield PRECISION_SUPPORTED.fail(problem, fix="Use `attention: sdpa`.", field="target.attention")


def _flash_attention_problem(spec: Spec, gpu: Gpu | None) -> str | None:
    if not spec.target.attention.startswith("flash_attention"):
        return None
    version = spec.target.attention[-1]
    name, needed = f"FlashAttention {version}", AMPERE if version == "2" else HOPPER
    if spec.target.device == "cpu":
        return f"{name} needs a GPU."
    if gpu and gpu.is_amd and version == "3":
        return f"{name} is built for NVIDIA's Hopper GPUs, and the {gpu.name} is from AMD."
    if gpu and gpu.capability < needed:
        return lacks(gpu, name, needed)
    if gpu and version == "3" and gpu.capability[0] > HOPPER[0]:
        return f"{name} is built for compute capability 9.0, and the {gpu.name} has {gpu.capability_text}."
    return f"{name} computes in 16 bits, and the precision is `fp32`." if spec.train.precision == "fp32" else None


def moving_share(learning_rate: float) -> float:
    """The share of bf16 weights that a step of this size changes."""
    return math.erf(HALF_GAPS_PER_WEIGHT * learning_rate / (WEIGHT_DEVIATION * math.sqrt(2)))


@check
def update_survives_rounding(context: ValidationContext) -> Iterator[Finding]:
    train, lora, field = context.spec.train, context.spec.lora, "train.precision"
    if train.precision != "bf16":
        yield UPDATE_SURVIVES.ok("The trainable weights are kept in fp32.", field=field)
    elif lora and not lora.train_fully:
        yield UPDATE_SURVIVES.ok("LoRA's B matrix starts at 0, so its updates are not rounded away.", field=field)
    elif train.learning_rate:
        share = moving_share(train.learning_rate)
        weights = "the weights of `lora.train_fully`" if lora else "the weights"
        step = f"In pure bf16, a step at learning rate {train.learning_rate:g}"
        if share >= FEW_MOVE:
            yield UPDATE_SURVIVES.ok(f"{step} moves about {share:.0%} of {weights}.", field=field)
        else:
            message = f"{step} rounds away on about {min(1 - share, 0.999):.1%} of {weights}."
            yield UPDATE_SURVIVES.finding("fail" if share < TOO_FEW_MOVE and not lora else "warn", message, field=field)


@check
def heads_split_evenly(context: ValidationContext) -> Iterator[Finding]:
    target, model = context.spec.target, context.inputs.models.get("model")
    degrees = {"target.sequence_parallel": target.sequence_parallel}
    degrees["target.vllm.tensor_parallel"] = target.vllm.tensor_parallel if target.vllm else 1
    for field, degree in degrees.items():
        if degree == 1:
            continue
        if model is None:
            yield HEADS_SPLIT.deferred(_NO_CONFIG.format("its heads"), field=field)
        elif counts := head_counts(model.config):
            linear = (dimension(model.config, f"linear_num_{kind}_heads") for kind in ("key", "value"))
            yield judge_heads(*counts, degree, field, tuple(filter(None, linear)))
        else:
            message = "The model's config.json does not give the number of heads."
            yield HEADS_SPLIT.warn(message, fix=f"Make sure that {degree} divides it.", field=field)


def judge_heads(heads: int, kv_heads: int, degree: int, field: str, linear: tuple[int, ...] = ()) -> Finding:
    """Check that the heads divide over `degree` GPUs. Key-value heads are replicated if there are fewer than GPUs."""

    def uneven(gpus: int) -> str | None:
        if heads % gpus:
            return pluralize(heads, "attention head")
        if kv_heads % gpus and gpus % kv_heads:
            return pluralize(kv_heads, "key-value head")
        return next((pluralize(number, "linear-attention head") for number in linear if number % gpus), None)

    if (which := uneven(degree)) is None:
        return HEADS_SPLIT.ok(f"{pluralize(heads, 'attention head')} divide over {degree} GPUs.", field=field)
    fix = f"Use {join_words(gpus for gpus in range(1, min(heads, 64) + 1) if uneven(gpus) is None)}."
    return HEADS_SPLIT.fail(f"{which} do not divide over {degree} GPUs.", fix=fix, field=field, observed=degree)


@check
def context_holds_sequence(context: ValidationContext) -> Iterator[Finding]:
    spec, model = context.spec, context.inputs.models.get("model")
    field, _ = context.method.length_limit
    if model is None:
        yield CONTEXT_HOLDS.deferred(_NO_CONFIG.format("its context length"), field=field)
        return
    max_length, whose = context_length(model.config), "the model's context"
    if spec.target.vllm and (limit := spec.trl.get("vllm_max_model_length") or 0) > 0:  # -1 lets vLLM choose
        if max_length and limit > max_length:
            message = f"vLLM is asked for {limit:,} tokens, and the model's context length is {max_length:,}."
            yield CONTEXT_HOLDS.fail(message, fix=f"Use {max_length:,} or less.", field="trl.vllm_max_model_length")
            return
        max_length, whose = limit, "`vllm_max_model_length`"
    if max_length:
        tokens, is_counted = longest_input(spec, context.inputs)
        described = f"{whose} of {pluralize(max_length, 'token')}"
        fits = CONTEXT_HOLDS.ok(f"No sequence is known to exceed {described}.", field=field, expected=max_length)
        yield context.method.check_context_length(tokens, max_length, described, is_counted) or fits
