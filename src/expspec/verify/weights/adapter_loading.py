"""Checking that PEFT would load every tensor of an adapter into the class that its base's config names."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding
from expspec.core.text import join_words, pluralize
from expspec.models.adapters import ALL_LINEAR, backtracks, matching, with_parents
from expspec.models.names import is_head
from expspec.verify.weights.adapter import FITS
from expspec.verify.weights.evidence import read_base
from expspec.verify.weights.loading import LOADS
from expspec.weights.classes import component_of
from expspec.weights.folder import ADAPTER_CONFIG, config_of, read_headers
from expspec.weights.loader import PEFT_PREFIX, Loader, loader_of
from expspec.weights.pairing import Tensors, counterparts

Config = Mapping[str, Any]

# What follows a module's name in a key: the tensors that PEFT adds, or the module's own.
_AFTER_MODULE = re.compile(r"(\.base_layer)*\.((lora_\w+|token_adapter|trainable_tokens_\w+)(\..*)?|[^.]+)$")
# PEFT saves these beside embeddings that were resized, and does not need them.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.(weight|bias)$")
_LAYER = re.compile(r"\.(\d+)\.")
_MERGE = "`expspec merge` can use the adapter as it is."


def check_adapter_loads(folder: Path, base: Path | None, findings: list[Finding]) -> list[Finding]:
    """`findings`, the results of the adapter's other checks, and whether it loads. One cause is reported once."""
    if any((finding.rule, finding.status) == (FITS.id, "fail") for finding in findings):
        return findings
    loads = list(_loads(folder, base))
    if any(finding.status == "fail" for finding in loads):
        findings = [finding for finding in findings if (finding.rule, finding.status) != (FITS.id, "warn")]
    return [*findings, *loads]


def _loads(folder: Path, base: Path | None) -> Iterator[Finding]:
    config = config_of(folder, ADAPTER_CONFIG)
    keys = [key for key in read_headers(folder, adapter=True) if not _SPARE_COPY.search(key)]
    if str(config.get("peft_type") or "LORA").upper() != "LORA":
        return
    if twice := [key for key in keys if key.startswith(PEFT_PREFIX * 2)]:
        yield LOADS.fail(
            f"The adapter was wrapped twice, so PEFT would load {len(keys) - len(twice):,} of its "
            f"{pluralize(len(keys), 'tensor')}: their names repeat `{PEFT_PREFIX}`, as in {twice[0]}.",
            fix=f"Call get_peft_model() once, and give the trainer no peft_config for a PEFT model. {_MERGE}",
        )
        return
    tensors = read_base(base)[0] if base else {}
    loader = loader_of(config_of(base)) if base and tensors and _is_for_generation(config) else None
    if loader is None:
        return
    loaded = {key: loader.adapter_key(key) if ".lora_" in key else key for key in keys}
    modules = {key: _AFTER_MODULE.sub("", name).removeprefix(PEFT_PREFIX) for key, name in loaded.items()}
    live = {*loader.shapes} or {name for saved in tensors for name in loader.load(saved).names}
    known = set(with_parents(name.rpartition(".")[0] for name in (*live, loader.head or "")))
    adapted = list(dict.fromkeys(module for key, module in modules.items() if ".lora_" in key))
    problems = (
        _unprefixed(loaded)
        or _misplaced(loader, modules, known, tensors)
        or _not_targeted(config, adapted)
        or _not_saved(config, modules.values(), known)
    )
    yield (
        problems
        or _without_tensors(loader, config, adapted)
        or LOADS.ok(f"PEFT loads every tensor into {loader.name}.")
    )


def _is_for_generation(config: Config) -> bool:
    """Whether the adapter is meant for the base's own class, and not for a classifier or an encoder made from it."""
    mapping = config.get("auto_mapping")
    named = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    has_loader = named is None or loader_of({"architectures": [named]}) is not None
    return config.get("task_type") in (None, "CAUSAL_LM") and has_loader and not config.get("layer_replication")


def _unprefixed(loaded: Mapping[str, str]) -> Finding | None:
    if bare := [key for key, name in loaded.items() if not name.startswith(PEFT_PREFIX)]:
        return LOADS.fail(
            f"PEFT would drop {len(bare):,} of the adapter's {pluralize(len(loaded), 'tensor')}: their names lack "
            f"`{PEFT_PREFIX}`, as in {bare[0]}.",
            fix=f"Save the adapter with the PEFT model's save_pretrained(). {_MERGE}",
        )
    return None


def _misplaced(loader: Loader, modules: Mapping[str, str], known: set[str], base: Tensors) -> Finding | None:
    """Fail if the loaded model calls a module otherwise than the adapter does."""
    every = list(dict.fromkeys(modules.values()))
    strays = [name for name in every if name not in known and not loader.stacks_adapter(name)]
    partners = counterparts((f"{name}.weight" for name in strays), base)
    wanted = {name: loader.load(old.name).names[0] for name, old in partners.items() if not is_head(name)}
    wanted = {
        name.removesuffix(".weight"): live.removesuffix(".weight") for name, live in wanted.items() if loader.has(live)
    }
    strays = strays if loader.architecture else list(wanted)
    if not strays:
        return None
    name = strays[0]
    message = f"PEFT would load {len(every) - len(strays):,} of the adapter's {pluralize(len(every), 'module')}: "
    if name not in wanted:
        return LOADS.fail(f"{message}{loader.name} has no {name}.", fix="Use the base that the adapter was trained on.")
    message += f"{loader.name} calls {name} {wanted[name]}."
    if "language_model." in wanted[name] and "language_model." not in name:
        message += " The adapter was trained on the text-only class."
    fix = f"Load the base with the class that the adapter was trained on, or train on {loader.name}. {_MERGE}"
    return LOADS.fail(message, fix=fix, expected=wanted[name], observed=name)


def _not_targeted(config: Config, adapted: list[str]) -> Finding | None:
    """PEFT builds the adapter from its config, and drops the tensors of any other module."""
    bare = {target.removesuffix(".weight") for target in _names(config, "target_parameters")}
    exempt = set(matching(adapted, list(bare))) | {name for name in adapted if "experts" in name.split(".")}
    exempt |= {
        name for name in adapted if config.get("ensure_weight_tying") and component_of(f"{name}.") == "embeddings"
    }
    targeted = _targeted(config, adapted)
    if targeted is None or not (others := [name for name in adapted if name not in targeted and name not in exempt]):
        return None
    return LOADS.fail(
        f"PEFT would drop {len(others):,} of the adapter's {pluralize(len(adapted), 'module')}, such as {others[0]}: "
        f"{ADAPTER_CONFIG} does not target them.",
        fix=f"Use the {ADAPTER_CONFIG} that was saved with these weights, or correct its target_modules.",
    )


def _not_saved(config: Config, saved: Iterable[str], known: set[str]) -> Finding | None:
    wanted = matching(sorted(known), _names(config, "modules_to_save"))
    present = set(with_parents(saved))
    absent = [name for name in wanted if name not in present]
    if absent and not config.get("ensure_weight_tying"):
        return LOADS.fail(
            f"{ADAPTER_CONFIG} lists {join_words(absent, 'and', 2)} under modules_to_save, and the adapter has no such "
            "tensors, so PEFT would refuse it.",
            fix="Save the adapter again with the PEFT model's save_pretrained(), which includes those modules.",
        )
    return None


def _without_tensors(loader: Loader, config: Config, adapted: list[str]) -> Finding | None:
    """Warn of targets for which nothing was saved. PEFT saves them all, so the others were lost."""
    modules = loader.architecture.modules if loader.architecture else ()
    linear = [module.name for module in modules if module.kind == "linear" and not module.vision]
    whole = tuple(f"{name}." for name in matching(with_parents(linear), _names(config, "modules_to_save")))
    targeted = (_targeted(config, linear) or set()) - set(adapted)
    if absent := [name for name in linear if name in targeted and not f"{name}.".startswith(whole)]:
        return LOADS.warn(
            f"{ADAPTER_CONFIG} targets {pluralize(len(absent), 'module')} for which the adapter has no tensors, "
            f"such as {absent[0]}. PEFT would leave them untrained.",
            fix="If the adapter was sharded, gather it before saving.",
        )
    return None


def _targeted(config: Config, names: list[str]) -> set[str] | None:
    """Those of the modules that PEFT would adapt, or None if the config leaves that to PEFT."""
    targets, excluded = (_selector(config, key) for key in ("target_modules", "exclude_modules"))
    patterns = [selector for selector in (targets, excluded) if isinstance(selector, str)]
    if not targets or targets == ALL_LINEAR or any(map(backtracks, patterns)):
        return None
    chosen = set(matching(names, targets)) - set(matching(names, excluded))
    layers = config.get("layers_to_transform")
    layers = [layers] if type(layers) is int else layers
    if layers and isinstance(layers, list) and isinstance(targets, list):
        stacks = _selector(config, "layers_pattern")
        stacks = [stacks] if isinstance(stacks, str) and stacks else stacks
        if not all(re.fullmatch(r"\w+", stack) for stack in stacks):
            return None
        number = re.compile(rf"(?:^|\.)(?:{'|'.join(stacks)})\.(\d+)\.") if stacks else _LAYER
        return {n for n in chosen if n in targets or ((found := number.search(n)) and int(found[1]) in layers)}
    return chosen


def _selector(config: Config, key: str) -> str | list[str]:
    return config[key] if isinstance(config.get(key), str) else _names(config, key)


def _names(config: Config, key: str) -> list[str]:
    return [str(name) for name in config[key]] if isinstance(config.get(key), list) else []
