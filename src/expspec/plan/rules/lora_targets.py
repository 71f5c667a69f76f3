"""Whether `lora.targets` and `lora.train_fully` name modules that the model has."""

import re
from collections.abc import Iterator
from dataclasses import replace

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import closest, join_words, pluralize
from expspec.models.adapters import (
    ADAPTABLE,
    Adapter,
    adapter_of,
    backtracks,
    is_all_linear,
    lora_targets,
    matching,
    old_experts,
    refused_by_peft,
    with_parents,
)
from expspec.models.kinds import expert_names
from expspec.models.layout import Architecture
from expspec.plan.context import ValidationContext, check
from expspec.plan.hardware.lengths import has_images
from expspec.plan.vision import frozen_pattern
from expspec.spec.train import Lora

TARGETS_MATCH = Rule(
    "lora-targets-match",
    reason="PEFT silently skips a target that matches no module, so less is trained than the spec says.",
    fix="Name linear modules of the model, or use `all-linear`.",
)

FIELD = "lora.targets"


@check
def lora_targets_match(context: ValidationContext) -> Iterator[Finding]:
    lora, model = context.spec.lora, context.inputs.models.get("model")
    if lora is None or not _compiles(lora):
        return
    if model is None:
        yield TARGETS_MATCH.deferred(
            "The model's config.json is not available; the job matches the targets.", field=FIELD
        )
    elif (architecture := model.architecture) is None:
        message = f"The model's modules are not known, since {model.why_unknown}; the job matches the targets."
        yield TARGETS_MATCH.deferred(message, field=FIELD)
    else:
        images, frozen = has_images(context.spec, context.inputs), frozen_pattern(context.spec.vision)
        # A run that began before this model could be checked must be able to finish.
        is_lenient = context.is_under_way and architecture.origin != "config"
        for finding in _findings(lora, architecture, images, frozen):
            yield replace(finding, status="warn") if is_lenient and finding.status == "fail" else finding


def _compiles(lora: Lora) -> bool:
    """Whether the targets are valid as a regular expression. `settings-agree` reports it if not."""
    try:
        return not isinstance(pattern := lora_targets(lora), str) or (
            bool(re.compile(pattern)) and not backtracks(pattern)
        )
    except re.error:
        return False


def _findings(lora: Lora, architecture: Architecture, images: bool | None, frozen: str | None) -> Iterator[Finding]:
    adapter, modules = adapter_of(architecture, lora, frozen), (*architecture.modules, *old_experts(architecture))
    names = with_parents(module.name for module in modules)
    adaptable = [module.name for module in modules if module.kind in ADAPTABLE]
    if problems := list(_unmatched(lora, names, adaptable, exact=architecture.exact)):
        yield from problems
    elif problem := _on_the_head(adapter, architecture):
        yield problem
    elif (
        problem := _cannot_learn(lora, adapter, images)
        or _refused(adapter, architecture)
        or _experts(lora, adapter, architecture)
    ):
        yield problem if architecture.exact else replace(problem, status="warn")
    else:
        vision = sum(module.vision for module in adapter.modules)
        counts = {"language_model": len(adapter.modules) - vision, "vision": vision, "elements": adapter.elements}
        message = f"LoRA adapts {pluralize(counts['language_model'], 'module')} in the language model"
        message += f" and {vision:,} in the vision tower" if vision else ""
        message += " and its stacked experts" if any(module.kind == "experts" for module in adapter.stacked) else ""
        message += f"; {'' if architecture.exact else 'about '}{adapter.elements:,} elements are trained."
        yield TARGETS_MATCH.ok(message, field=FIELD, observed=counts)


def _on_the_head(adapter: Adapter, architecture: Architecture) -> Finding | None:
    for module in architecture.modules:
        if module.kind == "head" and module.name in adapter.unsupported:
            leaf = module.name.rpartition(".")[2]
            fix = f"Leave it out of the targets. To train it, use `lora.train_fully: [{leaf}]`."
            return TARGETS_MATCH.fail(f"TRL does not allow an adapter on `{leaf}`.", fix=fix, field=FIELD)
    return None


def _refused(adapter: Adapter, architecture: Architecture) -> Finding | None:
    """The state-space and convolution modules on which PEFT raises an error."""
    for module in adapter.modules:
        leaf, (channels, *rest) = module.name.rpartition(".")[2], module.shapes["weight"]
        is_depthwise = module.kind == "convolution" and len(rest) == 2 and rest[0] == 1 and not module.vision
        if refused_by_peft(architecture, module) or (is_depthwise and adapter.rank % channels):
            others = (m for m in architecture.modules if m.kind == "linear" and not refused_by_peft(architecture, m))
            leaves = sorted({other.name.rpartition(".")[2] for other in others if not other.vision})
            message = f"PEFT cannot adapt `{leaf}` in a {architecture.model_type} model."
            return TARGETS_MATCH.fail(message, fix=f"Use `lora.targets: [{', '.join(leaves)}]`.", field=FIELD)
    return None


def _cannot_learn(lora: Lora, adapter: Adapter, images: bool | None) -> Finding | None:
    if adapter.unsupported:
        message = f"The targets match `{min(adapter.unsupported, key=len)}`, which is not a layer that LoRA can adapt."
        return TARGETS_MATCH.fail(message, field=FIELD)
    if not adapter.modules and not adapter.stacked:
        return TARGETS_MATCH.fail(
            "Every target is frozen or in `train_fully`, so no module gets an adapter.", field=FIELD
        )
    if lora.dora and (others := [m.name for m in (*adapter.modules, *adapter.stacked) if m.kind != "linear"]):
        message = f"DoRA is for linear layers, and the targets match `{others[0]}`, which is not one."
        return TARGETS_MATCH.fail(message, fix="Target only linear layers, or remove `dora`.", field="lora.dora")
    if adapter.elements == adapter.vision_elements and images is False:
        message = "The targets match only the vision tower, and the data has no images, so the adapter cannot learn."
        return TARGETS_MATCH.fail(message, fix="Add modules of the language model, such as `q_proj`.", field=FIELD)
    return None


def _experts(lora: Lora, adapter: Adapter, architecture: Architecture) -> Finding | None:
    if not adapter.stacked:
        return None
    gate, up, _ = expert_names(architecture.model_type)
    leaves = {module.name.rpartition(".")[2] for module in adapter.stacked}
    if (gate in leaves) != (up in leaves):
        message = f"The experts' `{gate}` and `{up}` are one tensor, so PEFT adapts both or neither."
        return TARGETS_MATCH.fail(message, fix="Name both.", field=FIELD)
    if lora.dropout:
        message = "PEFT cannot apply dropout to an adapter on stacked experts or their router."
        return TARGETS_MATCH.fail(message, fix="Remove it, or target only the attention.", field="lora.dropout")
    return None


def _unmatched(lora: Lora, names: list[str], adaptable: list[str], *, exact: bool) -> Iterator[Finding]:
    """Unless the names are `exact`, loading may change their prefixes, so only a name's last part is reliable."""
    targets = [] if is_all_linear(lora) else lora_targets(lora)
    if isinstance(targets, str) and not matching(names, targets):
        example = min(adaptable, key=lambda name: ".0." not in name, default="")
        message = f"The regular expression `{targets}` matches no module."
        fix = f"It must match a whole name, such as `{example}`."
        yield TARGETS_MATCH.finding("fail" if exact else "warn", message, fix=fix, field=FIELD)
    lists = {FIELD: (targets, adaptable), "lora.train_fully": (list(lora.train_fully), names)}
    for field, (wanted, offered) in lists.items():
        if isinstance(wanted, list) and (missing := [name for name in wanted if not matching(names, [name])]):
            certain = exact or any("." not in name for name in missing)
            message = f"The model has no module named {join_words(f'`{name}`' for name in missing)}."
            yield TARGETS_MATCH.finding(
                "fail" if certain else "warn", message, fix=_suggest_modules(missing, offered), field=field
            )


def _suggest_modules(missing: list[str], offered: list[str]) -> str:
    if any(not re.fullmatch(r"[\w.]+", name) for name in missing):
        return "A list takes only plain names. Give `all-linear` or a regular expression as the only target."
    leaves = list(dict.fromkeys(leaf for name in offered if not (leaf := name.rpartition(".")[2]).isdecimal()))
    likely = closest(missing[0], leaves) if len(missing) == 1 else None
    return (f"Did you mean `{likely}`? " if likely else "") + f"It has {join_words(leaves, 'and', most=16)}."
