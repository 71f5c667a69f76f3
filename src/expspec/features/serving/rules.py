"""Rules for a `serve` section that could not work, or that would serve something other than the trained model."""

import re
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words, pluralize
from expspec.features.serving.commands import VLLM_RANKS, device_of, is_separate, placeholders, serving_gpu
from expspec.features.serving.results import LOOPBACK
from expspec.models.architectures import context_length
from expspec.plan.context import ValidationContext, check
from expspec.plan.hardware.capability import PRECISION_SUPPORTED, judge_fp8
from expspec.plan.hardware.gpus import suggestion
from expspec.plan.rules.hardware import CONTEXT_HOLDS, DEVICE_KNOWN
from expspec.spec.loader import Contract
from expspec.spec.model import Spec
from expspec.spec.serve import Serve

SERVES_TRAINED = Rule(
    "serves-trained-weights",
    reason="The gates test a run only if the server loads all of its trained weights.",
    fix="Pass `{model}` to the server.",
)
SERVE_CONSISTENT = Rule(
    "serve-settings-apply",
    reason="A setting that no program receives, or that another one overrides, would silently have no effect.",
    fix="Remove the setting.",
)

_VLLM_ONLY = ("tensor_parallel", "quantize", "max_tokens", "max_images", "scheduling", "memory_share", "args")
_OPTION_FIELDS = {
    "--host": None,
    "--uds": None,
    "--model": None,
    "--served-model-name": None,
    "--lora-modules": "adapter",
    "--port": "port",
    "--tensor-parallel-size": "tensor_parallel",
    "-tp": "tensor_parallel",
    "--quantization": "quantize",
    "-q": "quantize",
    "--max-model-len": "max_tokens",
    "--gpu-memory-utilization": "memory_share",
    "--async-scheduling": "scheduling",
    "--no-async-scheduling": "scheduling",
}
_EVERY_ADDRESS = re.compile(r"(^|[=/])(0\.0\.0\.0|\[::\])($|:)|(^|=)::$")


@check
def can_be_served(context: ValidationContext) -> Iterator[Finding]:
    """Validate the `serve` section. Missing serving code only warns, since it may be written after training."""
    if (serve := context.spec.serve) is None:
        return
    model = context.inputs.models.get("model")
    yield from serve_findings(context.spec, serve, model.config if model else None)
    if context.contract.tree is not None:  # the job's machine need not have the serving code
        for field, message in missing_files(context.contract, serve):
            yield SERVE_CONSISTENT.warn(message, fix="Add it before `expspec serve`.", field=field)


def serve_findings(spec: Spec, serve: Serve, config: dict | None) -> Iterator[Finding]:
    """Apply the serving rules. `config` is the model's, if it is available."""
    yield from _commands(spec, serve)
    yield from _overridden(serve)
    yield from _device(spec, serve)
    yield from _adapter(spec, serve, config)
    yield from _requests(serve, config)


def missing_files(contract: Contract, serve: Serve) -> Iterator[tuple[str, str]]:
    for field, names in (("serve.code", serve.code), ("serve.gates.images", serve.gates.images)):
        for index, name in enumerate(names):
            if not contract.local(name).exists():
                yield f"{field}.{index}", f"{display_path(contract.local(name))} does not exist."


def _commands(spec: Spec, serve: Serve) -> Iterator[Finding]:
    for name, words in (("command", serve.command), ("proxy", serve.proxy)):
        field = f"serve.{name}"
        if len(words) == 1 and " " in words[0]:
            message = f"`{field}` is one word with spaces in it, and no shell splits it."
            yield SERVE_CONSISTENT.fail(message, fix="Write it as a list, with one argument per item.", field=field)
        elif words and "port" not in placeholders(words):
            yield LOOPBACK.fail(f"`{field}` has no `{{port}}` placeholder.", field=field)
        elif any(map(_EVERY_ADDRESS.search, words)):
            yield LOOPBACK.fail(f"`{field}` would listen on every address.", field=field)
    if serve.command and "model" not in placeholders(serve.command):
        yield SERVES_TRAINED.fail("`serve.command` does not receive the trained model's path.", field="serve.command")
    if serve.proxy and "upstream" not in placeholders(serve.proxy):
        message = "`serve.proxy` does not receive the server's URL."
        yield SERVES_TRAINED.fail(message, fix="Pass `{upstream}` to it.", field="serve.proxy")
    for name in ("command", "args", "proxy", "model_name"):
        value = getattr(serve, name) or ()
        used = placeholders([value] if isinstance(value, str) else value)
        if "upstream" in used and name != "proxy":
            yield SERVE_CONSISTENT.fail("Only a proxy has an `{upstream}`.", field=f"serve.{name}")
        if "base" in used and not is_separate(spec, serve):
            message = "There is a `{base}` only for a LoRA run with `adapter: separate`."
            yield SERVE_CONSISTENT.fail(message, fix="Use `{model}`.", field=f"serve.{name}")
    if "base" in placeholders([serve.model_name or ""]):
        yield SERVES_TRAINED.fail(
            "The requests would go to the base model.", fix="Use `{name}`.", field="serve.model_name"
        )


def _overridden(serve: Serve) -> Iterator[Finding]:
    if serve.command:
        for name in _VLLM_ONLY:
            if getattr(serve, name) != Serve.model_fields[name].default:
                message = f"`serve.{name}` is a setting of vLLM, which `serve.command` replaces."
                yield SERVE_CONSISTENT.fail(message, fix="Put it into the command.", field=f"serve.{name}")
        return
    for index, word in enumerate(serve.args):
        option = word.partition("=")[0].replace("_", "-")
        if option in _OPTION_FIELDS:
            fix = f"Use `serve.{_OPTION_FIELDS[option]}`." if _OPTION_FIELDS[option] else "Remove it."
            yield SERVE_CONSISTENT.fail(f"expspec sets `{option}` itself.", fix=fix, field=f"serve.args.{index}")
    if serve.model_name not in (None, "{name}") and not serve.proxy:
        message = "vLLM serves the trained model under the spec's name, and the requests would ask for another."
        yield SERVES_TRAINED.fail(message, fix="Remove `model_name`.", field="serve.model_name")


def _device(spec: Spec, serve: Serve) -> Iterator[Finding]:
    device, gpu = device_of(spec, serve), serving_gpu(spec, serve)
    if gpu is None and device not in ("cpu", spec.target.device):
        likely = suggestion(device)
        fix = f"Did you mean {likely}?" if likely else "Write it as nvidia-smi names it."
        yield DEVICE_KNOWN.warn(f"{device} is not a known GPU.", fix=fix, field="serve.device")
    if serve.quantize and gpu:
        yield judge_fp8(gpu, "serve.quantize")
    elif serve.quantize and device == "cpu":
        yield PRECISION_SUPPORTED.fail("FP8 needs a GPU.", fix="Name one in `serve.device`.", field="serve.quantize")


def _adapter(spec: Spec, serve: Serve, config: dict | None) -> Iterator[Finding]:
    details = {"fix": "Use `adapter: merged`.", "field": "serve.adapter"}
    if serve.adapter == "separate" and spec.lora is None:
        yield SERVE_CONSISTENT.fail("The run trains no adapter.", field="serve.adapter")
    if spec.lora is None or not is_separate(spec, serve) or serve.command:
        return
    if fully_trained := spec.lora.train_fully:
        yield SERVES_TRAINED.fail(
            f"vLLM cannot load an adapter that has the full weights of {join_words(fully_trained, 'and')}.", **details
        )
    if spec.lora.dora:
        yield SERVES_TRAINED.fail("vLLM cannot load a DoRA adapter.", **details)
    if spec.lora.rank > VLLM_RANKS[-1]:
        yield SERVES_TRAINED.fail(f"vLLM loads adapters up to rank {VLLM_RANKS[-1]}.", **details)
    frozen = spec.vision is not None and spec.vision.tower == "frozen" and spec.vision.projector != "trained"
    if config and "vision_config" in config and not frozen and "--enable-tower-connector-lora" not in serve.args:
        yield SERVES_TRAINED.warn("vLLM ignores an adapter's weights for the vision tower.", **details)


def _requests(serve: Serve, config: dict | None) -> Iterator[Finding]:
    gates, context = serve.gates, context_length(config) if config else None
    if gates.concurrency > gates.requests:
        message = f"{pluralize(gates.requests, 'request')} cannot reach a concurrency of {gates.concurrency}."
        yield SERVE_CONSISTENT.fail(message, fix="Send more requests.", field="serve.gates.concurrency")
    if serve.max_images and len(gates.images) > serve.max_images:
        message = f"Each request has {len(gates.images)} images, and the server takes {serve.max_images}."
        yield SERVE_CONSISTENT.fail(message, fix="Raise `serve.max_images`.", field="serve.gates.images")
    if context and serve.max_tokens and serve.max_tokens > context:
        message = f"vLLM is asked for {serve.max_tokens:,} tokens, and the model's context is {context:,}."
        yield CONTEXT_HOLDS.fail(message, fix=f"Use {context:,} or less.", field="serve.max_tokens")
    if (limit := serve.max_tokens or context) and gates.max_completion_tokens >= limit:
        message = f"A reply of {gates.max_completion_tokens:,} tokens leaves no room for a prompt in {limit:,}."
        yield CONTEXT_HOLDS.fail(message, field="serve.gates.max_completion_tokens")
