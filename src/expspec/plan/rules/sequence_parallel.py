"""Checks that Ulysses sequence parallelism gives the gradients of an unsplit run."""

from collections.abc import Iterator, Sequence

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.models.layout import text_config
from expspec.plan.arguments import attention_kernel
from expspec.plan.batch import ranks
from expspec.plan.context import ValidationContext, check
from expspec.plan.engine import ZERO_STAGES
from expspec.plan.hardware.lengths import has_images
from expspec.plan.layer_types import (
    GATED_DELTANET,
    LINEAR,
    Config,
    family,
    gated_deltanet_layers,
    has_unlisted_recurrence,
    layer_types,
    sliding_window,
)
from expspec.spec.model import Spec

SEQUENCE_PARALLEL = Rule(
    "sequence-parallel-supported",
    reason="Ulysses sequence parallelism splits each sequence across devices, and gathers it inside attention and "
    "Gated DeltaNet layers. TRL supports it for SFT on DeepSpeed. If tokens interact in any other way, the gradients "
    "are wrong and the loss does not show it.",
    fix="Remove `target.sequence_parallel`, and save memory with `strategy: zero3` or shorter sequences.",
)

VISION_LANGUAGE_MODELS = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("gemma3", "idefics3", "smolvlm", "llava", "mistral3"),
)
"""The model types with a vision tower that are tested to give an unsplit run's gradients on text."""

FIELD = "target.sequence_parallel"
_WITHOUT = f"Remove `{FIELD}`"
_SHORTER = f"{_WITHOUT}, and save memory with `strategy: zero3`, GPUs with more memory, or a lower `sft.max_tokens`."
# Attention that goes through transformers' attention interface, and layers that treat each token alone.
_SPLITTABLE = {"full_attention", "attention", "sliding_attention", "chunked_attention", "mlp", "moe"}

Obstacle = tuple[str, str]
"""A reason why Ulysses cannot be used, and an alternative."""


@check
def sequence_parallel_supported(context: ValidationContext) -> Iterator[Finding]:
    """Report the first reason why Ulysses cannot be used. Those that no setting can fix come first."""
    spec, size = context.spec, context.spec.target.sequence_parallel
    if size == 1:
        return
    model = context.inputs.models.get("model")
    config = model.config if model else {}
    if obstacle := next(_obstacles(context, config), None):
        yield SEQUENCE_PARALLEL.fail(obstacle[0], fix=obstacle[1], field=FIELD, observed=size)
    elif model is None:
        yield SEQUENCE_PARALLEL.deferred("Checking Ulysses needs the model's config.json.", field=FIELD)
    else:
        message = f"Ulysses can split each sequence over {size} devices."
        if linear := gated_deltanet_layers(config):
            message += f" In {pluralize(linear, 'linear-attention layer')}, the devices divide the heads instead."
        yield SEQUENCE_PARALLEL.ok(message, field=FIELD)
        if config.get("vision_config") and has_images(spec, context.inputs) is None:
            yield SEQUENCE_PARALLEL.deferred("Ulysses needs rows without images; the job checks the data.", field=FIELD)


def _obstacles(context: ValidationContext, config: Config) -> Iterator[Obstacle]:
    spec = context.spec
    if spec.sft is None:
        yield (
            f"TRL supports Ulysses for SFT only, not for {spec.method.upper()}.",
            f"{_WITHOUT}, and save memory with `strategy: zero3` and `micro_batch_size: 1`.",
        )
        return
    yield from unsplittable_layers(family(config), layer_types(config))
    if has_unlisted_recurrence(config):
        yield (
            "The model has Mamba or other recurrent layers. Ulysses would reset their state on every device, and the "
            "gradients would be wrong.",
            _SHORTER,
        )
    if has_images(spec, context.inputs):
        yield "The training data has images, and Ulysses can split only rows of text.", _SHORTER
    if config.get("vision_config") and family(config) not in VISION_LANGUAGE_MODELS:
        yield (
            f"Ulysses is not known to give the right gradients for `{family(config)}`. Among models with a vision "
            f"tower it supports {join_words((f'`{name}`' for name in VISION_LANGUAGE_MODELS), 'and', 99)}.",
            _SHORTER,
        )
    yield from _in_the_settings(spec, config)
    yield from _in_the_mask(spec, config)


def unsplittable_layers(model_family: str, layers: Sequence[str]) -> Iterator[Obstacle]:
    """The layers that would see only their device's part of a sequence. The job asks again with the loaded config."""
    splittable = _SPLITTABLE | {LINEAR} if model_family in GATED_DELTANET else _SPLITTABLE
    if others := [kind for kind in layers if kind not in splittable]:
        kinds = join_words((f"`{kind}`" for kind in sorted(set(others))), "or")
        yield (
            f"In {len(others)} of the model's {pluralize(len(layers), 'layer')} ({kinds}), each device would see only "
            "its own part of a sequence, and the gradients would be wrong. Ulysses gathers it for ordinary attention, "
            "and for the Gated DeltaNet layers of Qwen3-Next, Qwen3.5 and OLMo Hybrid.",
            _SHORTER,
        )


def _in_the_settings(spec: Spec, config: Config) -> Iterator[Obstacle]:
    assert spec.sft is not None
    target = spec.target
    if target.strategy not in ZERO_STAGES:
        yield f"Ulysses runs on DeepSpeed only, not under {target.strategy}.", "Use `strategy: zero3` or `zero2`."
    if ranks(spec) % target.sequence_parallel:
        yield (
            f"{pluralize(ranks(spec), 'device')} cannot form groups of {target.sequence_parallel} that share a "
            "sequence.",
            f"Make `{FIELD}` a divisor of {ranks(spec)}, or add devices.",
        )
    if attention_kernel(spec, config) == "eager":
        yield "Ulysses does not work with eager attention.", "Use `attention: sdpa` or `flash_attention_2`."
    if spec.sft.loss_type != "nll" or spec.trl.get("label_smoothing_factor"):
        yield "Under Ulysses the loss is plain cross-entropy.", f"{_WITHOUT}, or use `nll` without label smoothing."
    if gated_deltanet_layers(config) and (spec.trl.get("model_init_kwargs") or {}).get("use_kernels"):
        yield (
            "Kernels from the Hub replace the code in which the devices exchange a linear-attention layer's inputs.",
            "Remove `trl.model_init_kwargs.use_kernels`, and add flash-linear-attention to `stack`.",
        )


def _in_the_mask(spec: Spec, config: Config) -> Iterator[Obstacle]:
    """What is lost with the attention mask. FlashAttention finds packed rows and sliding windows without one."""
    assert spec.sft is not None
    flash, longest = spec.target.attention.startswith("flash"), spec.sft.max_tokens or float("inf")
    if (spec.sft.packing or spec.trl.get("padding_free")) and not (flash and spec.target.micro_batch_size == 1):
        yield (
            "Ulysses drops the attention mask and fixes the batch's shape, so it cannot keep these packed rows apart.",
            "Use `attention: flash_attention_2` with `micro_batch_size: 1`, or do not pack.",
        )
    window = sliding_window(config)
    if window and not flash and window < longest:
        yield (
            f"Ulysses drops the attention mask, and with it the model's sliding window of {window:,} tokens.",
            f"Use `attention: flash_attention_2`, or keep `sft.max_tokens` within {window:,}.",
        )
    chunk = text_config(config).get("attention_chunk_size")
    if isinstance(chunk, int) and chunk < longest:
        yield (
            f"Ulysses drops the attention mask, and with it the model's attention chunks of {chunk:,} tokens.",
            f"{_WITHOUT}, or keep `sft.max_tokens` within {chunk:,}.",
        )
