"""Checks of a LoRA adapter: whether scale·B·A changed, and whether it fits its base."""

from collections.abc import Iterator
from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.models.names import component, wrapper_in
from expspec.verify.weights.evidence import CHANGED, Changes, WeightEvidence, evidence_of, finite_finding, read_base
from expspec.weights.change import compare
from expspec.weights.lora import Adapter, keeps_adapter_name, module_changes, read_adapter
from expspec.weights.pairing import Tensors, counterparts, is_quantised, is_resized
from expspec.weights.stream import Progress

FITS = Rule(
    "adapter-fits-base",
    reason="PEFT only warns when an adapter's keys match no module, and then runs or merges the bare base.",
    fix="Use the base that the adapter was trained on.",
)
TRAINED = Rule(
    "adapter-modules-trained",
    reason="A module that no gradient reached, such as a vision tower under text data, keeps B at zero.",
    fix="Leave those modules out of the LoRA targets, or train on data that reaches them.",
)


def check_adapter(folder: Path, base: Path | None, start: Path | None, progress: Progress | None) -> WeightEvidence:
    adapter = read_adapter(folder)
    earlier = read_adapter(start) if start else None
    tensors, problems = read_base(base) if base else ({}, [])
    if not adapter.modules:
        scanned = compare([(tensor, None) for tensor in adapter.tensors.values()], progress)
        unknown = CHANGED.unverified(
            f"This {adapter.kind} adapter has no LoRA modules, so its starting values are not known.",
            fix="Merge it with PEFT and audit the merged model against the base.",
        )
        return WeightEvidence([finite_finding(dict(zip(adapter.tensors, scanned, strict=True))), unknown])
    changes, uncompared = adapter_changes(adapter, earlier, tensors, progress)
    findings = [
        finite_finding(changes),
        _changed(adapter, earlier, changes, uncompared),
        *_untrained_modules(adapter, changes),
    ]
    findings += _unloadable(adapter)
    if tensors:
        findings += [fit_finding(adapter, tensors), *_nested(adapter, tensors)]
    else:
        fix = "Pass the model that the adapter was trained on as --base."
        findings += problems or [FITS.unverified("There is no base to check the adapter's keys against.", fix=fix)]
    return evidence_of(findings, changes, "Change of scale·B·A" if earlier else "Size of scale·B·A")


def adapter_changes(
    adapter: Adapter, earlier: Adapter | None, base: Tensors, progress: Progress | None
) -> tuple[Changes, list[str]]:
    """The change of each weight that the adapter affects, and the names of those with no known starting value."""
    before = {module.weight: module for module in earlier.modules.values()} if earlier else {}
    modules = list(adapter.modules.values())
    same = counterparts((module.weight for module in modules), {name: module.a for name, module in before.items()})
    by_tensor = {module.a: module for module in before.values()}
    starts = [by_tensor[same[module.weight]] if module.weight in same else None for module in modules]
    starts = [old if old and old.shape == new.shape else None for new, old in zip(modules, starts, strict=True)]
    results = module_changes(list(zip(modules, starts, strict=True)), progress)
    changes = {module.weight: result for module, result in zip(modules, results, strict=True)}

    origins = counterparts(adapter.whole, base) | counterparts(adapter.whole, earlier.whole if earlier else {})
    origins = {
        name: old
        for name, old in origins.items()
        if not is_quantised(old, base)
        and (old.shape == adapter.whole[name].shape or is_resized(adapter.whole[name], old))
    }
    results = compare([(tensor, origins.get(name)) for name, tensor in adapter.whole.items()], progress)
    for name, result in zip(adapter.whole, results, strict=True):
        if name in changes:  # an adapted embedding is saved whole as well
            result.elements = 0
            changes[name].include(result)
        else:
            changes[name] = result
    return changes, [
        name for name in adapter.whole if name not in origins and name.removesuffix(".weight") not in adapter.modules
    ]


def fit_finding(adapter: Adapter, base: Tensors) -> Finding:
    """Check that the base has a weight of the right shape for every module, ignoring name prefixes."""
    modules = [module for module in adapter.modules.values() if module.experts is None]
    targets = counterparts((module.weight for module in modules), base)
    if lost := [module.name for module in modules if module.weight not in targets]:
        return FITS.fail(
            f"Only {len(targets):,} of {pluralize(len(modules), 'module')} are in the base; {lost[0]} is not.",
            expected=len(modules),
            observed=len(targets),
        )
    shapes = {module.weight: module.shape for module in modules}
    wanted = {name: adapter.whole.get(name, old) for name, old in targets.items()}
    for name, old in wanted.items():
        if old.shape != shapes[name] and not is_quantised(old, base):
            message = f"The adapter's {name} is {list(shapes[name])}, and the base's is {list(old.shape)}."
            return FITS.fail(message, expected=old.shape, observed=shapes[name])
    for name, old in counterparts(adapter.whole, base).items():
        new = adapter.whole[name]
        if new.shape != old.shape and not is_resized(new, old) and not is_quantised(old, base):
            message = f"The adapter's {name} is {list(new.shape)}, and the base's is {list(old.shape)}."
            return FITS.fail(message, expected=old.shape, observed=new.shape)
    bare = len(adapter.modules) - len(modules)
    unchecked = f" {pluralize(bare, 'target')} among stacked experts cannot be checked by name." if bare else ""
    return FITS.ok(f"All {pluralize(len(modules), 'module')} match a weight of the base.{unchecked}")


def _changed(adapter: Adapter, earlier: Adapter | None, changes: Changes, uncompared: list[str]) -> Finding:
    modules = pluralize(len(adapter.modules), "module")
    moved = sum(changes[module.weight].updated > 0 for module in adapter.modules.values())
    if moved and (earlier or adapter.starts_at_zero):
        state = "differs from the starting adapter's" if earlier else "is not zero"
        return CHANGED.ok(f"B·A {state} in {moved:,} of {modules}.")
    if moved:
        return CHANGED.unverified(
            f"With init_lora_weights={adapter.initialisation!r}, B·A is nonzero even before training.",
            fix="Pass a save of the adapter from before its first step as --adapter.",
        )
    state = f"B·A {'equals that of the starting adapter' if earlier else 'is zero'} in all {modules}"
    if whole := sum(changes[name].updated > 0 for name in adapter.whole):
        return CHANGED.warn(f"{state}; only {pluralize(whole, 'tensor')} saved in full changed.")
    if uncompared:
        message = f"{state}, and there is nothing to compare {uncompared[0]} with."
        return CHANGED.unverified(message, fix="Pass the model that the adapter was trained on as --base.")
    return CHANGED.fail(
        f"{state}: {'training changed nothing' if earlier else 'the adapter does nothing'}.", observed=0
    )


def _untrained_modules(adapter: Adapter, changes: Changes) -> Iterator[Finding]:
    idle = [module.name for module in adapter.modules.values() if not changes[module.weight].updated]
    if not idle:
        yield TRAINED.ok("Every module of the adapter moved.")
    elif len(idle) < len(adapter.modules):
        parts = ", ".join(sorted({component(f"{name}.") for name in idle}))
        yield TRAINED.warn(
            f"{len(idle):,} of {len(adapter.modules):,} modules never moved ({parts}), such as {idle[0]}."
        )


def _unloadable(adapter: Adapter) -> Iterator[Finding]:
    for name in adapter.tensors:
        if fault := wrapper_in(name) or (keeps_adapter_name(name) and "the adapter's name"):
            yield FITS.fail(
                f"The adapter's keys still carry {fault} (as in {name}), so PEFT would load none of them.",
                fix="Unwrap the model before save_pretrained(). `expspec merge` can use the adapter as it is.",
            )
            return


def _nested(adapter: Adapter, base: Tensors) -> Iterator[Finding]:
    """Warn if the adapter's names have the `language_model.` prefix of a multimodal class but the base is text-only."""
    nested = next((name for name in adapter.modules if "language_model." in name), None)
    if nested and not any("language_model." in name or component(name) in ("vision", "audio") for name in base):
        yield FITS.warn(
            f"The adapter's modules are nested ({nested}) and the base's are not, so PEFT would match none.",
            fix="Use the multimodal base, or `expspec merge`, which maps the names.",
        )
