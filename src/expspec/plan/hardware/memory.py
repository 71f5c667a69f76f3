"""The memory that a workload needs on each GPU, and the disk that its checkpoints need. All in bytes."""

from dataclasses import dataclass, replace

from expspec.plan.hardware.activations import FP32, activations, cache_per_token, logits, sampling
from expspec.plan.hardware.gpus import GIB
from expspec.plan.hardware.workload import Workload

CUDA_CONTEXT = 0.75 * GIB
NCCL_BUFFERS = 0.75 * GIB
# The caching allocator cannot reuse every freed block; this is the waste, as a share of the short-lived tensors.
ALLOCATOR_SLACK = 0.25
# The elements that ZeRO-3 updates, or keeps gathered, at once: DeepSpeed's default for both.
ZERO3_GROUP = 1e9
# The part of its memory budget that vLLM always fills; it reserves the rest for activations.
VLLM_MIN_FRACTION = 0.85
VLLM_WORKSPACE = 1 * GIB
# The key of the negative part that corrects for memory which is not in use at the same time.
OVERLAP = "never held together"

# For each trainable weight: states of the weight's own type, and bytes of states of a fixed type.
_OPTIMIZER_STATES = {
    "adamw_torch_fused": (2, 0),
    "adamw_torch": (2, 0),
    "adafactor": (0, 0),
    "sgd": (0, 0),
    "adagrad": (1, 0),
    "rmsprop": (1, 0),
    "adamw_8bit": (0, 2),
    "adamw_bnb_8bit": (0, 2),
    "paged_adamw_8bit": (0, 2),
    "paged_adamw_32bit": (0, 8),
    "lion_8bit": (0, 1),
    "lion_32bit": (0, 4),
}
# These make a temporary as large as all the weights during a step.
_UNFUSED = ("adamw_torch", "adagrad", "rmsprop")


@dataclass(frozen=True)
class Estimate:
    """The memory of one GPU. `parts` add up to `peak`. `certain` is a lower bound for any data, kernel or allocator.

    `allocated` is the part of the peak that `torch.cuda.max_memory_allocated()` sees, and `reserved` the part that
    `max_memory_reserved()` sees. `loading` is a 4-bit model before it is sharded. It counts for those and for
    `certain`, but not for `peak`, which decides the micro-batch.
    """

    parts: dict[str, int]
    certain: int
    allocated: int
    reserved: int
    loading: int = 0

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def estimate(work: Workload) -> Estimate:
    sampler = work.sampler
    vllm = sampler.budget if sampler and sampler.colocated else 0
    asleep = bool(sampler and sampler.sleeps)
    persistent, (fixed, in_pass, in_step) = _persistent(work), _buffers(work)
    gradients = _gradients(work) if work.cpu_offload == "none" else 0
    transient = {"activations": activations(work), "logits": logits(work), "sampling": sampling(work)}
    if work.cpu_offload == "all":  # ZeRO-3 then gathers the model to sample even on one GPU
        transient["sampling"] = sampling(replace(work, ranks=max(2, work.ranks)))
    # Without gradient accumulation, gradients are allocated as activations are freed. DeepSpeed preallocates them.
    early = gradients if work.accumulation > 1 or work.deepspeed else 0
    short_lived = transient["activations"] + transient["logits"] + in_pass
    phases = (
        early + short_lived,
        gradients + in_step,
        (gradients if work.deepspeed else 0) + transient["sampling"] + (vllm if asleep else 0),
    )
    tensors = sum(persistent.values()) + fixed + max(phases) + (0 if asleep else vllm)
    slack = ALLOCATOR_SLACK * max(short_lived, in_step, transient["sampling"])
    parts = {
        "weights": persistent["weights"],
        "gradients": gradients,
        **persistent,
        **transient,
        "vLLM": vllm,
        "buffers": fixed + max(in_pass, in_step),
    }
    parts |= {"CUDA and allocator": _context(work) + slack, OVERLAP: tensors - sum(parts.values())}
    certain = _lower_bound(work, persistent, gradients, vllm * VLLM_MIN_FRACTION, asleep)
    shown = {name: round(size) for name, size in parts.items() if round(size)}
    loading = _loading(work)
    certain, allocated, reserved = (round(max(size, loading)) for size in (certain, tensors, tensors + slack))
    return Estimate(shown, certain, allocated, reserved, round(loading))


def _context(work: Workload) -> float:
    return CUDA_CONTEXT + (NCCL_BUFFERS if work.ranks > 1 else 0)


def _persistent(work: Workload) -> dict[str, float]:
    """What stays on the GPU throughout."""
    has_weights = work.cpu_offload != "all"
    return {
        "weights": _weights(work) * has_weights,
        "optimizer": _optimizer(work) * (work.cpu_offload == "none"),
        "reference model": _reference(work) * has_weights,
        "teachers": sum(teacher.frozen_bytes(2) for teacher in work.models.teachers),
        "reward models": sum(model.frozen_bytes(work.compute, head=False) for model in work.models.reward_models),
    }


def offloaded(work: Workload) -> float:
    """What one rank keeps in RAM instead of on its GPU. The optimizer gets its gradients in its own precision."""
    if work.cpu_offload == "none":
        return 0
    weights = _weights(work) + _reference(work) if work.cpu_offload == "all" else 0
    return weights + _optimizer(work) + work.trainable * work.trained / work.ranks


def _loading(work: Workload) -> float:
    """transformers loads a quantized model whole onto each GPU. Only then does the engine shard or offload it."""
    leaves_the_gpu = work.shards > 1 or work.cpu_offload == "all"
    return _frozen_weights(work) if work.linear < work.compute and leaves_the_gpu else 0


def loading_peak(work: Workload) -> float:
    """The peak while a 4-bit model loads: the model, and the matrix that is being quantized. 0 if it is no phase."""
    matrix = work.model.decoder.hidden * work.model.decoder.mlp * work.compute
    return _loading(work) and _loading(work) + matrix + _context(work)


def unsharded_sampling(work: Workload) -> tuple[float, float]:
    """The size of the whole model as FSDP2 gathers it, and the peak if that stays on the GPU during sampling."""
    whole = work.trainable * work.compute + _frozen_weights(work)
    needed = (whole + sampling(work)) * (1 + ALLOCATOR_SLACK)
    return whole, sum(_persistent(work).values()) + needed + _context(work)


def _lower_bound(work: Workload, persistent: dict[str, float], gradients: float, vllm: float, asleep: bool) -> float:
    """A lower bound: the memory during an optimizer step.

    A vision tower gets no gradient without images, and paged optimizer states can move to the CPU.
    """
    vision = work.trainable_in_tower
    used = 1 if work.images or not vision else 1 - vision / work.trainable
    optimizer = 0 if work.optimizer.startswith("paged") else persistent["optimizer"]
    held = sum(persistent.values()) - persistent["optimizer"] + used * optimizer
    if work.cpu_offload == "all" and work.linear >= work.compute:
        held += work.model.layer_elements * work.compute
    return held + (max(used * gradients, vllm) if asleep else used * gradients + vllm)


def _working_bytes(work: Workload) -> int:
    """Bytes per trainable weight in a pass. DeepSpeed uses 16 bits, and keeps master weights with the optimizer."""
    return work.compute if work.deepspeed else work.trained


def _frozen_weights(work: Workload) -> float:
    if work.adapter is None:
        return (work.model.elements - work.trainable) * work.frozen
    linear = work.model.linear_elements
    return linear * work.linear + (work.model.elements - linear) * work.frozen


def _weights(work: Workload) -> float:
    return (work.trainable * _working_bytes(work) + _frozen_weights(work)) / work.shards


def _gradients(work: Workload) -> float:
    return work.trainable * _working_bytes(work) / (1 if work.strategy == "ddp" else work.ranks)


def optimizer_bytes(work: Workload) -> int:
    states, fixed = _OPTIMIZER_STATES.get(work.optimizer, (2, 0))
    if not work.deepspeed:
        return states * work.trained + fixed
    return (states + (work.compute < FP32)) * work.trained + fixed


def _optimizer(work: Workload) -> float:
    return work.trainable * optimizer_bytes(work) / (1 if work.strategy == "ddp" else work.ranks)


def _reference(work: Workload) -> float:
    """The reference model, which TRL loads in the policy's dtype."""
    return work.model.elements * _working_bytes(work) / work.shards if work.reference else 0


def _buffers(work: Workload) -> tuple[float, float, float]:
    """The strategy's buffers: permanent ones, those of a forward and backward pass, and those of an optimizer step."""
    model, trainable = work.model, work.trainable
    unfused = work.optimizer in _UNFUSED
    # bitsandbytes unpacks one matrix at a time.
    unpacked = model.decoder.hidden * model.decoder.mlp * work.compute if work.linear < work.compute else 0
    if work.deepspeed:
        buckets = 2 * model.decoder.hidden**2 * work.compute
        updated = trainable / work.ranks if work.strategy == "zero2" else min(trainable / work.ranks, ZERO3_GROUP)
        gathers = work.shards > 1 or work.cpu_offload == "all"
        gathered = min(model.elements, ZERO3_GROUP + model.layer_elements) * work.compute if gathers else 0
        if work.cpu_offload != "none":  # gradients wait here to be copied out, and updated weights are copied back
            leaving = min(trainable, model.vocabulary_elements) * work.compute
            return 0, buckets + gathered + unpacked + leaving, updated * work.compute
        return 0, buckets + gathered + unpacked, updated * work.trained * (1 + unfused)
    step = _gradients(work) if unfused and work.cpu_offload == "none" else 0
    if work.strategy == "ddp":
        # DDP's buckets copy every gradient, and autocast keeps its 16-bit weights until the forward pass ends.
        cast = trainable * work.compute if work.trained > work.compute else 0
        return (_gradients(work) if work.ranks > 1 else 0), cast + unpacked, step
    gathered = (2 * model.layer_elements + model.vocabulary_elements) * work.compute
    # The job has FSDP2 reduce in every pass, so only a layer's and the outer modules' gradients are ever whole.
    unreduced = min(trainable, model.layer_elements + model.vocabulary_elements)
    return 0, gathered + unreduced * work.trained + unpacked, step


def vllm_needs(work: Workload) -> tuple[int, int]:
    """Bytes on each vLLM GPU: for the weights, and for the weights plus the KV cache of one full-length sequence."""
    assert work.sampler is not None
    decoder, parallel = work.model.decoder, work.sampler.tensor_parallel
    per_weight = work.sampler.bytes_per_weight
    linear = min(work.linear, per_weight) if work.sampler.colocated else per_weight
    weights = (work.model.elements * per_weight - work.model.linear_elements * (per_weight - linear)) / parallel
    context = min(work.length, work.sampler.context) if decoder.windowed else work.sampler.context
    cache = context * cache_per_token(decoder, 2) / min(parallel, decoder.kv_heads)
    return round(weights), round(weights + cache + VLLM_WORKSPACE)


def disk(work: Workload) -> tuple[int, int]:
    """The size of the final model or adapter, and of one checkpoint."""
    model = work.trainable * work.trained
    # FSDP2 and ZeRO-2 write the weights once more in a format of their own. ZeRO-3's are among the optimizer's states.
    again = _working_bytes(work) if work.strategy in ("fsdp2", "zero2") else 0
    return model, model + work.trainable * (again + optimizer_bytes(work))


def gib(size: float) -> str:
    """Format a size in GiB, or in MiB if it would round to 0.0 GiB."""
    return f"{size / GIB:,.1f} GiB" if abs(size) >= 0.1 * GIB else f"{size / 2**20:,.1f} MiB"
