"""Checks that transformers can load the model as the spec asks."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words
from expspec.models.architectures import quantization
from expspec.models.support import is_known, supports
from expspec.plan.context import ValidationContext, check
from expspec.plan.rendering.strictness import softened

ATTENTION_SUPPORTED = Rule(
    "attention-supported",
    reason="If the model does not support the attention kernel, transformers raises an error or downloads another, "
    "unpinned kernel.",
    fix="Remove `target.attention`. The job then uses `sdpa`, or `eager` where the model lacks that.",
)
REMOTE_CODE = Rule(
    "model-code-loads",
    reason="A model with custom code in `auto_map` needs `trust_remote_code`, and the model's pin covers only the "
    "code in its own repository.",
    fix="Read the model's Python files, then set `trl: {trust_remote_code: true}`.",
)
IS_CAUSAL = Rule(
    "model-is-causal",
    reason="TRL loads the class that `architectures` names, and trains it to predict the next token. An encoder, an "
    "encoder-decoder model or a classifier crashes, or sees the tokens that it should predict.",
    fix="Start from a decoder-only language model, whose class ends in `ForCausalLM`.",
)
QUANTIZED_TRAINS = Rule(
    "quantized-model-trainable",
    reason="transformers cannot update weights that were saved quantized, or quantize them again by another method.",
    fix="Start from the model's unquantized checkpoint.",
)

_NEED_AN_ADAPTER = ("bitsandbytes", "gptq", "awq")
_OTHER_HEADS = {
    "ForMaskedLM": "a masked language model",
    "ForPreTraining": "an encoder",
    "ForSequenceClassification": "a classifier",
    "ForTokenClassification": "a classifier",
    "ForMultipleChoice": "a classifier",
    "ForQuestionAnswering": "an extractive model",
}


@check
def model_is_causal(context: ValidationContext) -> Iterator[Finding]:
    if (model := context.inputs.models.get("model")) is None:
        return
    classes = model.config.get("architectures")
    name = str(classes[0] if isinstance(classes, list) and classes else model.config.get("model_type"))
    kind = next((kind for ending, kind in _OTHER_HEADS.items() if name.endswith(ending)), None)
    if model.config.get("is_encoder_decoder") is True and not name.endswith("ForCausalLM"):
        kind = "an encoder-decoder model"
    if kind:
        yield softened(context, IS_CAUSAL.fail(f"{name} is {kind}, not a causal language model.", field="model"))


@check
def quantized_model_trainable(context: ValidationContext) -> Iterator[Finding]:
    model, lora = context.inputs.models.get("model"), context.spec.lora
    if model is None or not (method := quantization(model.config)):
        return
    if "quantization_config" in (context.spec.trl.get("model_init_kwargs") or {}):  # it may ask to dequantize
        return
    if lora is None and method in _NEED_AN_ADAPTER:
        message = f"The checkpoint is quantized by {method}, so its weights cannot be fine-tuned in full."
        fix = "Add a `lora` section, or start from the unquantized checkpoint."
        yield softened(context, QUANTIZED_TRAINS.fail(message, fix=fix, field="model"))
    elif lora and lora.quantize and method != "bitsandbytes":
        message = f"The checkpoint is already quantized by {method}, so bitsandbytes cannot load it."
        fix = "Remove `lora.quantize`, or start from the unquantized checkpoint."
        yield softened(context, QUANTIZED_TRAINS.fail(message, fix=fix, field="lora.quantize"))


@check
def attention_supported(context: ValidationContext) -> Iterator[Finding]:
    target = context.spec.target
    for field, model in context.inputs.models.items():
        if target.chooses_attention and not supports(model.config, target.attention):
            message = (
                f"`{field}` is a {model.config.get('model_type')} model, which does not support {target.attention}."
            )
            yield ATTENTION_SUPPORTED.fail(message, field="target.attention")


@check
def model_code_loads(context: ValidationContext) -> Iterator[Finding]:
    options = context.spec.trl
    is_trusted = options.get("trust_remote_code") or (options.get("model_init_kwargs") or {}).get("trust_remote_code")
    for field, model in context.inputs.models.items():
        classes = model.config.get("auto_map")
        if not isinstance(classes, dict):
            continue
        if not is_trusted and not is_known(model.config) and "AutoConfig" in classes:
            message = (
                f"transformers has no model of type {model.config.get('model_type')}; `{field}` brings its own code."
            )
            yield REMOTE_CODE.fail(message, field=field)
        others = sorted(
            {name.partition("--")[0] for name in classes.values() if isinstance(name, str) and "--" in name}
        )
        if is_trusted and others:
            message = (
                f"`{field}` takes its code from the newest commit of {join_words(others, 'and')}, which no pin covers."
            )
            fix = "Copy those Python files into a local copy of the model, and drop the `owner/name--` in `auto_map`."
            report = REMOTE_CODE.fail if context.spec.target.offline else REMOTE_CODE.warn
            yield report(message, fix=fix, field=field)
