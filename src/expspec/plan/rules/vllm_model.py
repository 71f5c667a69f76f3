"""Models and adapters whose weights TRL cannot send to vLLM, and sizes with which vLLM does not start."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.models.adapters import lora_targets, matching
from expspec.models.architectures import quantization
from expspec.models.names import is_head, token_embeddings_of
from expspec.plan.batch import ranks
from expspec.plan.context import ValidationContext, check
from expspec.plan.hardware.lengths import has_images
from expspec.plan.rules.vllm import VLLM_APPLIES, samples_with_vllm
from expspec.plan.vision import TILED_TYPES

# TRL gives a colocated vLLM this many tokens for each of its steps, and vLLM needs one for each running sequence.
_BATCHED_TOKENS = 4096


@check
def weights_can_be_sent(context: ValidationContext) -> Iterator[Finding]:
    spec, model = context.spec, context.inputs.models.get("model")
    if not samples_with_vllm(spec):
        return
    if spec.lora and spec.lora.quantize and spec.target.strategy == "fsdp2":
        message = "Under `fsdp2` TRL does not dequantize a 4-bit base, so it cannot merge the adapter for vLLM."
        yield VLLM_APPLIES.fail(message, fix="Use `ddp` or `zero2`, or remove `quantize`.", field="lora.quantize")
    if model is None or not (method := quantization(model.config)):
        return
    fix = "Start from the unquantized model. `lora.quantize: nf4` quantizes only the trainer's copy."
    if model.config["quantization_config"].get("load_in_8bit"):
        yield VLLM_APPLIES.fail("TRL cannot send 8-bit weights to vLLM.", fix=fix, field="model")
    else:
        message = f"vLLM loads this model quantized ({method}), and TRL sends it weights that are not."
        yield VLLM_APPLIES.warn(message, fix=fix, field="model")


@check
def tied_embeddings_stay_tied(context: ValidationContext) -> Iterator[Finding]:
    lora, model = context.spec.lora, context.inputs.models.get("model")
    if not samples_with_vllm(context.spec) or lora is None or model is None:
        return
    architecture = model.architecture
    modules = architecture.modules if architecture else ()
    if not (any(module.tied for module in modules) if architecture else model.config.get("tie_word_embeddings")):
        return
    tied = "The model ties its embeddings to its head, and vLLM holds them as one tensor."
    if copies := [name for name in lora.train_fully if is_head(f"{name}.weight") or _is_embedding(name)]:
        message = f"{tied} `train_fully` would train a separate `{copies[0]}`."
        yield VLLM_APPLIES.fail(message, fix="Remove it, or sample without vLLM.", field="lora.train_fully")
    names = [module.name for module in modules] or lora.targets
    if matching(filter(_is_embedding, names), lora_targets(lora)):
        message = f"{tied} So an adapter on the embeddings also changes vLLM's head, but not the trainer's."
        yield VLLM_APPLIES.warn(message, fix="Leave the embeddings out of the targets.", field="lora.targets")


def _is_embedding(module: str) -> bool:
    return token_embeddings_of([f"{module}.weight"]) is not None


@check
def server_can_place_images(context: ValidationContext) -> Iterator[Finding]:
    spec, vllm, model = context.spec, context.spec.target.vllm, context.inputs.models.get("model")
    if not samples_with_vllm(spec) or vllm is None or vllm.mode != "server" or model is None:
        return
    if model.config.get("model_type") in (*TILED_TYPES, "mistral3") and has_images(spec, context.inputs):
        message = (
            "This model's processor gives an image several runs of image tokens, and TRL can send a vLLM server only "
            "images that have one."
        )
        yield VLLM_APPLIES.fail(message, fix="Use `mode: colocate`.", field="target.vllm.mode")


@check
def colocated_engine_starts(context: ValidationContext) -> Iterator[Finding]:
    spec, vllm = context.spec, context.spec.target.vllm
    if not samples_with_vllm(spec) or vllm is None:
        return
    length = spec.trl.get("vllm_max_model_length")
    if vllm.mode == "colocate" and isinstance(length, int) and length < 1:
        message = f"TRL multiplies this length to size a colocated vLLM's batches, so it cannot be {length}."
        fix = "Give the longest prompt plus `grpo.max_completion_tokens`, or remove it."
        yield VLLM_APPLIES.fail(message, fix=fix, field="trl.vllm_max_model_length")
    if vllm.mode == "colocate" and context.batch and context.batch.rollout:
        sequences = context.batch.rollout // ranks(spec) * vllm.tensor_parallel
        if sequences > _BATCHED_TOKENS:
            message = (
                f"Each colocated vLLM would run {sequences:,} sequences at once, and TRL allows it {_BATCHED_TOKENS:,}."
            )
            fix = "Sample fewer prompts in a rollout, or use `mode: server`."
            yield VLLM_APPLIES.fail(message, fix=fix, field="grpo.prompts_per_rollout", observed=sequences)
