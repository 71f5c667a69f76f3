"""Validation of `lora.start_from`: the adapter must be the one that `lora` describes, and fit the model."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path
from expspec.models.adapters import adapter_of, is_all_linear
from expspec.plan.context import ValidationContext, check
from expspec.plan.vision import frozen_pattern
from expspec.record.lineage import read_lineage
from expspec.record.names import MODEL
from expspec.sources.added_tokens import added_tokens
from expspec.sources.model import read_config
from expspec.spec.train import Lora
from expspec.verify.weights.adapter import fit_finding
from expspec.weights import read_headers
from expspec.weights.folder import ADAPTER, ADAPTER_CONFIG
from expspec.weights.lora import read_adapter
from expspec.weights.merge import chat_template

FIELD = "lora.start_from"

START_MATCHES = Rule(
    "starting-adapter-matches",
    reason="PEFT only warns when an adapter's weights match no module, and another alpha rescales them. Training "
    "would then start from another model than the pinned one.",
    fix="Make the `lora` section describe the adapter, and use the model that it was trained on.",
)

_SETTINGS = {"rank": ("r", 8), "alpha": ("lora_alpha", 8), "rslora": ("use_rslora", False), "dora": ("use_dora", False)}
_VARIANTS = ("lora_bias", "trainable_token_indices", "layer_replication", "alora_invocation_tokens", "use_qalora")
_MERGE = "Merge it into its base with `expspec merge`, and use the result as `model`."


@check
def starting_adapter_matches(context: ValidationContext) -> Iterator[Finding]:
    lora, folder = context.spec.lora, context.inputs.paths.get(FIELD)
    if lora is None or lora.start_from is None:
        return
    if folder is None:
        yield START_MATCHES.deferred("The job compares the adapter with the `lora` section.", field=FIELD)
        return
    try:
        config = _read(folder, has_weights=FIELD in context.inputs.hashes)
        problems = [*_settings(lora, config), *_modules(context, lora, config)]
        problems = problems or [*_fit(context, folder), *_tokens(context, folder, config)]
        yield from problems or [START_MATCHES.ok("The `lora` section describes the starting adapter.", field=FIELD)]
        yield from _surroundings(context, folder)
    except RuleViolation as violation:
        yield from (START_MATCHES.fail(f.message, fix=f.fix, field=FIELD) for f in violation.findings)


def _read(folder: Path, has_weights: bool) -> dict[str, Any]:
    """The adapter's config. Raises RuleViolation unless the folder has a plain LoRA adapter."""
    if not (folder / ADAPTER_CONFIG).is_file():
        fix = "To continue from a full model, name it as `model`."
        if (folder / MODEL / ADAPTER_CONFIG).is_file():
            fix = f"Name the run's adapter: {display_path(folder / MODEL)}."
        raise RuleViolation(START_MATCHES.fail(f"{display_path(folder)} has no {ADAPTER_CONFIG}.", fix=fix))
    if has_weights and not (folder / ADAPTER).is_file():
        fix = "Save it as safetensors; pickles are never loaded."
        raise RuleViolation(START_MATCHES.fail(f"{display_path(folder)} has no {ADAPTER}.", fix=fix))
    config = read_config(folder / ADAPTER_CONFIG)
    options = {
        "peft_type": str(config.get("peft_type")).upper() != "LORA",
        "bias": config.get("bias", "none") != "none",
    }
    # PEFT itself writes these patterns for stacked experts.
    options |= {
        key: config.get(key) and not config.get("target_parameters") for key in ("rank_pattern", "alpha_pattern")
    }
    options["init_lora_weights"] = str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq"))
    if key := next((key for key, is_set in (options | {k: config.get(k) for k in _VARIANTS}).items() if is_set), None):
        message = f"The adapter has `{key}: {json.dumps(config.get(key))[:80]}`, which `lora` cannot describe."
        raise RuleViolation(START_MATCHES.fail(message, fix=_MERGE))
    return config


def _settings(lora: Lora, config: dict[str, Any]) -> Iterator[Finding]:
    for name, (key, default) in _SETTINGS.items():
        if (saved := config.get(key, default)) != getattr(lora, name):
            yield _differs(name, saved, getattr(lora, name))


def _modules(context: ValidationContext, lora: Lora, config: dict[str, Any]) -> Iterator[Finding]:
    """Compare the modules that each side selects, since PEFT saves `all-linear` as a list of names."""
    targets, whole = _names(config.get("target_modules")), _names(config.get("modules_to_save"))
    model = context.inputs.models.get("model")
    architecture = model.exact_architecture if model else None
    if architecture is None or not targets or config.get("target_parameters"):
        are_plain = not is_all_linear(lora) and all(name.isidentifier() for name in (*targets, *lora.targets))
        same_targets = not are_plain or targets == lora.targets or bool(config.get("target_parameters"))
        same_whole = whole == lora.train_fully
    else:
        frozen = frozen_pattern(context.spec.vision)
        asked = adapter_of(architecture, lora, frozen)
        saved = adapter_of(architecture, lora.model_copy(update={"targets": targets, "train_fully": whole}), frozen)
        same_targets, same_whole = asked.modules == saved.modules, asked.whole == saved.whole
    if not same_whole:
        yield _differs("train_fully", list(whole), list(lora.train_fully))
    elif not same_targets:
        yield _differs("targets", list(targets), list(lora.targets))


def _names(value: Any) -> tuple[str, ...]:
    return tuple(sorted(set(map(str, value)))) if isinstance(value, list) else (str(value),) if value else ()


def _differs(name: str, saved: Any, asked: Any) -> Finding:
    def shown(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else json.dumps(value)

    message = f"`lora.{name}` is {shown(asked)}, and the starting adapter has {shown(saved)}."
    fix = f"Set `{name}: {shown(saved)}`. To train another adapter on top of this one, merge it first."
    return START_MATCHES.fail(message, fix=fix, field=f"lora.{name}", expected=saved, observed=asked)


def _fit(context: ValidationContext, folder: Path) -> Iterator[Finding]:
    """Check the adapter's shapes against the model's, if the weights of both are on this machine."""
    inputs = context.inputs
    if FIELD in inputs.hashes and "model" in inputs.hashes and "model" in inputs.models:
        finding = fit_finding(read_adapter(folder), read_headers(inputs.paths["model"]))
        if finding.status == "fail":
            yield START_MATCHES.fail(finding.message, fix="Use the model that it was trained on.", field=FIELD)


def _tokens(context: ValidationContext, folder: Path, config: dict[str, Any]) -> Iterator[Finding]:
    """If the adapter has trained rows for added tokens, the spec must give each token the same id."""
    spec, base = context.spec, context.inputs.paths.get("model")
    if base is None or not config.get("modules_to_save"):
        return
    saved, known = added_tokens(folder), added_tokens(base)
    if saved is None or known is None:
        return
    asked = (*spec.tokens.add, *spec.tokens.add_special) if spec.tokens else ()
    theirs, ours = ([token for token in tokens if token not in known] for tokens in (saved, asked))
    if theirs and theirs != ours:
        message = f"The starting adapter was trained with the added tokens {json.dumps(theirs, ensure_ascii=False)}."
        yield START_MATCHES.fail(message, fix="List exactly these under `tokens`, in this order.", field=FIELD)


def _surroundings(context: ValidationContext, folder: Path) -> Iterator[Finding]:
    """Warn if the adapter was trained on another base, or with another chat template."""
    spec, inputs = context.spec, context.inputs
    try:
        run = read_lineage(folder)
    except RuleViolation:  # `lineage-intact` reports it
        run = None
    for base in (parent.model for parent in (run.parents if run else ()) if parent.relation == "base"):
        by_commit = (
            base.repo and spec.model.repo and (base.repo, base.revision) != (spec.model.repo, spec.model.revision)
        )
        by_hash = not base.repo and spec.model.path and base.sha256 not in (None, spec.model.sha256)
        if by_commit or by_hash:
            message = f"The adapter was trained on {base.name} with another pin than `model` has."
            yield START_MATCHES.warn(message, fix="Pin the model that it was trained on.", field=FIELD)
    if "model" in inputs.paths and spec.chat_template is None:
        own = chat_template(folder)
        if own and own != chat_template(inputs.paths["model"]):
            message = "The adapter was saved with another chat template than the model's, which this run would use."
            yield START_MATCHES.warn(message, fix="Name the adapter's template as `chat_template`.", field=FIELD)
