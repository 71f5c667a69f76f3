"""Checking that transformers would load every tensor of a full model, and find every tensor that it needs."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import display_path, join_words, pluralize
from expspec.models.layout import text_config
from expspec.models.names import head_of, is_buffer, is_head, token_embeddings_of, wrapper_in
from expspec.models.support import is_known
from expspec.weights.classes import component_of
from expspec.weights.folder import CONFIG, INDEX, SINGLE, config_of, ties_head
from expspec.weights.loader import PEFT_PREFIX, Loader, class_name, loader_of
from expspec.weights.pairing import Pairing, Tensors

LOADS = Rule(
    "export-loads",
    reason="transformers and PEFT only warn about a tensor whose name they do not expect. They drop it, and use random "
    "or untrained weights in its place.",
    fix="Save the model again with save_pretrained(), from the unwrapped model and with the base's class.",
)

_VALUE_HEADS = ("v_head.", "value_head.")  # TRL and LLaMA-Factory load these themselves
_WITH_A_HEAD = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


@dataclass
class _Faults:
    """Saved tensors that the model has no place for, tensors that it lacks, and (saved, expected) shapes."""

    dropped: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.dropped or self.missing or self.misshapen)

    def beyond(self, other: "_Faults") -> "_Faults":
        dropped, missing = set(other.dropped), set(other.missing)
        return _Faults(
            [name for name in self.dropped if name not in dropped],
            [name for name in self.missing if name not in missing],
            {name: shapes for name, shapes in self.misshapen.items() if other.misshapen.get(name) != shapes},
        )


def check_loads(folder: Path, saved: Tensors, base: Path | None, start: Tensors, pairing: Pairing) -> list[Finding]:
    """Check a full model against its own config. What is as true of the base is not held against it.

    `start` is the base's tensors, and is empty without a base.
    """
    base_config = config_of(base) if base and start else {}
    if not (folder / CONFIG).exists():
        message = f"The folder has no {CONFIG}, without which transformers cannot load it."
        no_config = [LOADS.warn(message, fix=f"Copy the base's {CONFIG} into it.")] if base_config else []
        return [*_still_wrapped(saved, start)] or no_config
    config = config_of(folder, strict=True)
    if failures := [*_still_wrapped(saved, start)] or [*_headless(folder, config, saved, base, start)]:
        return failures
    loader = loader_of(config) if start or not config.get("auto_map") else None
    if loader is None:
        return [*_renamed_for_own_code(config, base_config, pairing)]
    if not any((folder / name).exists() for name in (SINGLE, INDEX)) and not config.get("transformers_weights"):
        message = f"transformers looks for {SINGLE} or {INDEX}, and the folder has neither."
        return [LOADS.fail(message, fix="Restore the index, or save the model again.", file=display_path(folder))]
    base_loader = loader_of(base_config)
    if loader.architecture:
        faults = _against_architecture(loader, saved)
        if faults and base_loader and base_loader.architecture:
            faults = faults.beyond(_against_architecture(base_loader, start))
        healthy = f"{loader.name} loads every tensor, and lacks none."
    elif start:
        same_class = base_loader is not None and base_loader.name == loader.name
        faults = _against_base(loader, config, saved, start, pairing if same_class else Pairing())
        healthy = f"{loader.name} loads the tensors as it does the base's."
    else:
        return []
    return [_failure(loader, faults, pairing) if faults else LOADS.ok(healthy)]


def _still_wrapped(saved: Tensors, start: Tensors) -> Iterator[Finding]:
    for name in saved:
        if name in start:
            continue
        if wrapper := wrapper_in(name):
            yield LOADS.fail(
                f"Names such as {name} still carry `{wrapper}`, so transformers would not load them.",
                fix="Unwrap the model before saving it: accelerator.unwrap_model(model, keep_torch_compile=False).",
            )
            return
        if name.startswith(PEFT_PREFIX) or ".base_layer." in name:
            yield LOADS.fail(
                f"Names such as {name} are those of a PEFT model, so transformers would not load them.",
                fix="Save the adapter with the PEFT model's save_pretrained(), or call merge_and_unload() first.",
            )
            return


def _renamed_for_own_code(
    config: Mapping[str, Any], base_config: Mapping[str, Any], pairing: Pairing
) -> Iterator[Finding]:
    """transformers renames nothing for a model with its own code, except that it adds or removes one prefix."""
    if not config.get("auto_map") or is_known(config) or class_name(config) != class_name(base_config):
        return
    for new, old in pairing.pairs:
        is_same = old.name in (new.name, new.name.partition(".")[2]) or new.name == old.name.partition(".")[2]
        if not (is_same or is_head(new.name)):
            yield LOADS.fail(f"The model's code would drop {new.name}. The base calls it {old.name}.")
            return


def _headless(
    folder: Path, config: Mapping[str, Any], saved: Tensors, base: Path | None, start: Tensors
) -> Iterator[Finding]:
    """Fail if the config unties the output head and none was saved. This holds for any architecture."""
    is_untied = ties_head(folder) is False and not text_config(config).get("tie_word_embeddings")
    if not (is_untied and base and start and (class_name(config) or "").endswith(_WITH_A_HEAD)):
        return
    if "lm_head" in " ".join(saved):  # also a quantised one, which has no `weight`
        return
    if not head_of(saved) and (head_of(start) or (ties_head(base) and saved.keys() <= start.keys())):
        yield _no_head()


def _no_head() -> Finding:
    return LOADS.fail(
        f"{CONFIG} does not tie the output head to the embeddings, and no head was saved: transformers would make up a "
        "random one.",
        fix=f"If the model was trained with a tied head, set tie_word_embeddings to true in {CONFIG}. Otherwise save "
        "it again with its head.",
    )


def _against_architecture(loader: Loader, saved: Tensors) -> _Faults:
    assert loader.architecture is not None
    faults, filled, stacked = _Faults(), set[str](), Counter[str]()
    for name, tensor in saved.items():
        names, converted = loader.load(name)
        shape = loader.shapes.get(names[0])
        if shape is None:
            if not _may_be_dropped(loader, name, names[0]):
                faults.dropped.append(name)
            continue
        filled.update(names)
        if converted and len(names) == 1:
            stacked[names[0]] += tensor.elements
        elif not converted and tensor.shape != shape:
            faults.misshapen[name] = (tensor.shape, shape)
    for name, elements in stacked.items():
        if elements != (wanted := math.prod(loader.shapes[name])):
            faults.misshapen[name] = ((elements,), (wanted,))
    if any(module.tied for module in loader.architecture.modules):
        shared = {head_of(loader.shapes) or "", token_embeddings_of(loader.shapes) or ""}
        filled |= shared if filled & shared else set()
    faults.missing = [name for name in loader.shapes if name not in filled]
    return faults


def _against_base(
    loader: Loader, config: Mapping[str, Any], saved: Tensors, start: Tensors, pairing: Pairing
) -> _Faults:
    """For a model whose tensors are not known: each must land where the base's does, or at least in some module."""
    partners = {new.name: old.name for new, old in (*pairing.pairs, *pairing.quantised)}
    faults = _Faults()
    for name in saved:
        if name in start:
            continue
        loaded = loader.load(name).names[0]
        if name in partners and loaded != loader.head:
            wanted = loader.load(partners[name]).names[0]
            is_dropped = loaded != wanted and loader.has(wanted)
        else:
            is_dropped = not loader.has(loaded)
        if is_dropped and not _may_be_dropped(loader, name, loaded):
            faults.dropped.append(name)
    lost = {component_of(old.name) for old in pairing.missing} & {"vision", "audio"}
    lost -= {component_of(name) for name in saved} if lost else set()
    gone = (old.name for old in pairing.missing if component_of(old.name) in lost)
    needed = (loader.load(name).names[0] for name in gone if config.get(f"{component_of(name)}_config"))
    faults.missing = [name for name in needed if loader.has(name) and not loader.ignores(name)]
    return faults


def _may_be_dropped(loader: Loader, saved: str, loaded: str) -> bool:
    return loader.ignores(loaded) or is_buffer(saved) or saved.startswith(_VALUE_HEADS) or component_of(saved) == "mtp"


def _failure(loader: Loader, faults: _Faults, pairing: Pairing) -> Finding:
    if faults.dropped:
        name = faults.dropped[0]
        theirs = next((old.name for new, old in pairing.pairs if new.name == name and old.name != name), None)
        message = f"{loader.name} would drop {_counted(faults.dropped)}, such as {name}."
        message += f" The base calls it {theirs}." if theirs else ""
        if faults.missing:
            message += f" {pluralize(len(faults.missing), 'tensor')} of the model would be random."
        return LOADS.fail(message, observed=len(faults.dropped), expected=0)
    if faults.missing == [loader.head]:
        return _no_head()
    if faults.missing:
        return LOADS.fail(
            f"{loader.name} needs {_counted(faults.missing)} that the export lacks, and would make up random values: "
            f"{join_words(faults.missing, 'and', 2)}.",
            fix=f"Copy those tensors back from the base, or use the {CONFIG} that belongs to these weights.",
        )
    name, (found, wanted) = next(iter(faults.misshapen.items()))
    return LOADS.fail(
        f"{name} is {list(found)} and {CONFIG} makes it {list(wanted)}, so transformers would refuse the model.",
        fix=f"Use the {CONFIG} that belongs to these weights. After adding tokens, it needs the new vocab_size.",
        expected=wanted,
        observed=found,
    )


def _counted(names: Iterable[str]) -> str:
    """Count tensors, and name their component if it is only one, as in '333 vision tensors'."""
    parts = Counter(map(component_of, names))
    [only] = parts if len(parts) == 1 else [""]
    return pluralize(parts.total(), f"{only} tensor" if only in ("vision", "audio") else "tensor")
