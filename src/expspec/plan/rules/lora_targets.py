"""Whether `lora.targets` and `lora.train_fully` name modules that the model has."""

import re
from collections.abc import Iterator
from pathlib import Path

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import closest, join_words, pluralize
from expspec.models.adapters import (
    ADAPTABLE,
    EXPERT_NAMES,
    Adapter,
    adapter_of,
    backtracks,
    is_all_linear,
    lora_targets,
    matching,
    old_experts,
    with_parents,
)
from expspec.models.architectures import known_architecture
from expspec.models.layout import Architecture
from expspec.plan.context import ValidationContext, check
from expspec.plan.hardware.lengths import has_images
from expspec.plan.vision import frozen_pattern
from expspec.spec.train import Lora
from expspec.weights import read_headers

TARGETS_MATCH = Rule(
    "lora-targets-match",
    reason="PEFT silently skips a target that matches no module, so less is trained than the spec says.",
    fix="Name linear modules of the model, or use `all-linear`.",
)

FIELD = "lora.targets"
_HEAD_FIX = "Leave it out of the targets. To train it, use `lora.train_fully: [lm_head]`."


@check
def lora_targets_match(context: ValidationContext) -> Iterator[Finding]:
    lora, model = context.spec.lora, context.inputs.models.get("model")
    if lora is None or not _compiles(lora):
        return
    if model is None:
        yield TARGETS_MATCH.deferred(
            "The model's config.json is not available; the job matches the targets.", field=FIELD
        )
    elif architecture := known_architecture(model.config):
        images, frozen = has_images(context.spec, context.inputs), frozen_pattern(context.spec.vision)
        yield from _by_architecture(lora, architecture, images, frozen)
    elif shapes := _saved_shapes(context.inputs.paths.get("model")):
        yield from _by_saved_names(lora, shapes)
    else:
        message = "The architecture is unknown and its weights are not available; the job matches the targets."
        yield TARGETS_MATCH.deferred(message, field=FIELD)


def _compiles(lora: Lora) -> bool:
    """Whether the targets are valid as a regular expression. `settings-agree` reports it if not."""
    try:
        return not isinstance(pattern := lora_targets(lora), str) or (
            bool(re.compile(pattern)) and not backtracks(pattern)
        )
    except re.error:
        return False


def _by_architecture(
    lora: Lora, architecture: Architecture, images: bool | None, frozen: str | None
) -> Iterator[Finding]:
    adapter, stacked = adapter_of(architecture, lora, frozen), old_experts(architecture)
    names = with_parents(module.name for module in (*architecture.modules, *stacked))
    adaptable = [module.name for module in (*architecture.modules, *stacked) if module.kind in ADAPTABLE]
    problems = list(_unmatched(lora, names, adaptable, exact=True))
    if not problems and (problem := _cannot_learn(lora, adapter, images) or _experts(lora, adapter, architecture)):
        problems.append(problem)
    yield from problems
    if not problems:
        vision = sum(module.vision for module in adapter.modules)
        counts = {"language_model": len(adapter.modules) - vision, "vision": vision, "elements": adapter.elements}
        message = f"LoRA adapts {pluralize(counts['language_model'], 'module')} in the language model"
        message += f" and {vision:,} in the vision tower" if vision else ""
        message += " and its stacked experts" if any(module.kind == "experts" for module in adapter.stacked) else ""
        yield TARGETS_MATCH.ok(f"{message}; {adapter.elements:,} elements are trained.", field=FIELD, observed=counts)


def _cannot_learn(lora: Lora, adapter: Adapter, images: bool | None) -> Finding | None:
    if "lm_head" in adapter.unsupported:
        return TARGETS_MATCH.fail("TRL does not allow an adapter on `lm_head`.", fix=_HEAD_FIX, field=FIELD)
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
    gate, up, _ = EXPERT_NAMES[architecture.model_type]
    leaves = {module.name.rpartition(".")[2] for module in adapter.stacked}
    if (gate in leaves) != (up in leaves):
        message = f"The experts' `{gate}` and `{up}` are one tensor, so PEFT adapts both or neither."
        return TARGETS_MATCH.fail(message, fix="Name both.", field=FIELD)
    if lora.dropout:
        message = "PEFT cannot apply dropout to an adapter on stacked experts or their router."
        return TARGETS_MATCH.fail(message, fix="Remove it, or target only the attention.", field="lora.dropout")
    return None


def _saved_shapes(folder: Path | None) -> dict[str, tuple[int, ...]]:
    try:
        return {name: tensor.shape for name, tensor in read_headers(folder).items()} if folder else {}
    except (RuleViolation, OSError):
        return {}


def _by_saved_names(lora: Lora, shapes: dict[str, tuple[int, ...]]) -> Iterator[Finding]:
    """Match against the saved tensor names. Loading can change prefixes, so only a name's last part is reliable."""
    names = with_parents(["lm_head", *(name.rpartition(".")[0] for name in shapes)])
    matrices = [name.rpartition(".")[0] for name, shape in shapes.items() if len(shape) > 1]
    problems = list(_unmatched(lora, names, matrices, exact=False))
    if "lm_head" in lora.targets:
        problems.append(TARGETS_MATCH.fail("TRL does not allow an adapter on `lm_head`.", fix=_HEAD_FIX, field=FIELD))
    yield from problems or [TARGETS_MATCH.ok("The targets match modules of the saved weights.", field=FIELD)]


def _unmatched(lora: Lora, names: list[str], adaptable: list[str], *, exact: bool) -> Iterator[Finding]:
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
