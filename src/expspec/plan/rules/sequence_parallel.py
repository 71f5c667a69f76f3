"""Checks that Ulysses sequence parallelism gives the gradients of an unsplit run."""

from collections.abc import Iterator
from typing import Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.plan.arguments import attention_kernel
from expspec.plan.batch import ranks
from expspec.plan.context import ValidationContext, check
from expspec.plan.engine import ZERO_STAGES
from expspec.spec.model import Spec

SEQUENCE_PARALLEL = Rule(
    "sequence-parallel-supported",
    reason="Ulysses sequence parallelism splits each sequence across devices and gathers it inside attention. TRL "
    "supports it for SFT on DeepSpeed, and it is correct only if tokens interact through full causal attention alone.",
    fix="Remove `target.sequence_parallel`, and save memory with `strategy: zero3` or shorter sequences.",
)

_FIELD = "target.sequence_parallel"
_WITHOUT = f"Remove `{_FIELD}`"
_SHORTER = "save memory with `strategy: zero3`, GPUs with more memory, or a lower `sft.max_tokens`"


@check
def sequence_parallel_supported(context: ValidationContext) -> Iterator[Finding]:
    """Report the first reason why Ulysses cannot be used. Those that no setting can fix come first."""
    spec, size = context.spec, context.spec.target.sequence_parallel
    if size == 1:
        return
    model = context.inputs.models.get("model")
    if obstacle := next(_obstacles(spec, model.config if model else {}), None):
        yield SEQUENCE_PARALLEL.fail(obstacle[0], fix=obstacle[1], field=_FIELD, observed=size)
    elif model is None:
        yield SEQUENCE_PARALLEL.deferred("Checking Ulysses needs the model's config.json.", field=_FIELD)
    else:
        yield SEQUENCE_PARALLEL.ok(f"Ulysses can split each sequence over {size} devices.", field=_FIELD)


def _obstacles(spec: Spec, config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each reason why Ulysses cannot be used, with an alternative."""
    target, flash = spec.target, spec.target.attention.startswith("flash")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    layers = _layer_types(text)
    if spec.sft is None:
        yield (
            f"TRL supports Ulysses for SFT only, not for {spec.method.upper()}.",
            f"{_WITHOUT}, and save memory with `strategy: zero3` and `micro_batch_size: 1`.",
        )
        return
    if recurrent := sum(any(word in kind for word in ("linear_attention", "mamba", "conv")) for kind in layers):
        yield (
            f"{recurrent} of the model's {pluralize(len(layers), 'layer')} use linear attention or another recurrent "
            "state. Ulysses would reset it on every device, and the gradients would be wrong.",
            f"{_WITHOUT}, and {_SHORTER}.",
        )
    if config.get("vision_config"):
        yield "Ulysses cannot split the input of a model with a vision tower.", f"{_WITHOUT}, and {_SHORTER}."
    if target.strategy not in ZERO_STAGES:
        yield f"Ulysses runs on DeepSpeed only, not under {target.strategy}.", "Use `strategy: zero3` or `zero2`."
    if ranks(spec) % target.sequence_parallel:
        yield (
            f"{pluralize(ranks(spec), 'device')} cannot form groups of {target.sequence_parallel} that share a "
            "sequence.",
            f"Make `{_FIELD}` a divisor of {ranks(spec)}, or add devices.",
        )
    if attention_kernel(spec, config) == "eager":
        yield "Ulysses does not work with eager attention.", "Use `attention: sdpa` or `flash_attention_2`."
    if spec.sft.loss_type != "nll" or spec.trl.get("label_smoothing_factor"):
        yield "Under Ulysses the loss is plain cross-entropy.", f"{_WITHOUT}, or use `nll` without label smoothing."
    if (spec.sft.packing or spec.trl.get("padding_free")) and not (flash and target.micro_batch_size == 1):
        yield (
            "Ulysses drops the attention mask and fixes the batch's shape, so it cannot keep these packed rows apart.",
            "Use `attention: flash_attention_2` with `micro_batch_size: 1`, or do not pack.",
        )
    window = _window(text)
    if window and not flash and window < (spec.sft.max_tokens or window + 1):
        yield (
            f"Ulysses drops the attention mask, and with it the model's sliding window of {window:,} tokens.",
            f"Use `attention: flash_attention_2`, or keep `sft.max_tokens` within {window:,}.",
        )


def _layer_types(config: dict[str, Any]) -> list[str]:
    """Qwen3-Next and its successors may give only the interval, from which transformers makes the list."""
    if isinstance(listed := config.get("layer_types"), list):
        return [str(kind) for kind in listed]
    interval, depth = config.get("full_attention_interval"), config.get("num_hidden_layers")
    if isinstance(interval, int) and isinstance(depth, int) and interval > 0:
        return ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(depth)]
    return []


def _window(config: dict[str, Any]) -> int | None:
    window, layers = config.get("sliding_window"), _layer_types(config)
    slides = "sliding_attention" in layers if layers else config.get("use_sliding_window", True)
    return window if slides and isinstance(window, int) else None
