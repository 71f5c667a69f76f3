"""Checks that transformers can load the model as the spec asks."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words
from expspec.models.support import is_known, supports
from expspec.plan.context import ValidationContext, check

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
