"""The model that transformers makes of a checkpoint, worked out from its safetensors headers."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from expspec.models.kinds import class_facts, guessed_kind, is_encoder, module_of, numberless
from expspec.models.layout import Architecture, Module, Packed, Shape, text_config
from expspec.models.names import component, head_of, is_buffer, token_embeddings_of
from expspec.models.quantized import Saved, Unpacked, stays_packed, unpacked
from expspec.models.sizes import assemble, language_config, layer_of, main_stack, number
from expspec.models.support import Config, is_known
from expspec.weights.loader import Loaded, Loader, loader_of

_EXPERT = re.compile(r"experts\.(\d+)\.")
_STATISTICS = (".running_mean", ".running_var")
_KEYS_AND_VALUES = re.compile(r"\.self_attn\.[kv]_(proj|norm)\.")


def saved_architecture(config: Config, tensors: Mapping[str, Saved], facts: Config | None = None) -> Architecture:
    """The parameters, under the names and in the shapes that they have once loaded.

    The result is not `exact` for a class that transformers lacks, or where a header does not give a name or a shape.
    `facts` replaces the class's entry in the table of modules.
    """
    loader = loader_of(config)
    facts = class_facts(loader.name if loader else "") if facts is None else facts
    saved = unpacked(config, tensors)
    loaded = {name: loader.load(name) if loader else Loaded((name,)) for name in saved}
    sizes = ((names[0], math.prod(saved[name].shape)) for name, (names, _) in loaded.items())
    stack = main_stack(size for size in sizes if not is_encoder(numberless(size[0])))
    wanted = {n for n in {to.names[0] for to in loaded.values()} if not _is_dropped(n, config, loader, facts, stack)}
    kept = {name: to for name, to in loaded.items() if to.names[0] in wanted}
    shapes = _shapes(kept, saved)
    modules = _with_head(_modules(shapes, facts), config, loader, facts)
    exact = (
        loader is not None
        and is_known(config)
        and not facts.get("approximate")
        and all(len(names) == 1 and not saved[name].is_guess for name, (names, _) in kept.items())
        # A stray tensor, such as a value head. The loader does not know of optional towers.
        and all(loader.has(name) or is_encoder(numberless(name)) for name in shapes)
    )
    architecture = assemble(config, modules, "headers", exact=exact)
    quantized = [saved[name] for name in kept if saved[name].packed_bytes]
    if not (quantized and stays_packed(config)):
        return architecture
    packed = Packed(sum(math.prod(one.shape) for one in quantized), sum(one.packed_bytes for one in quantized))
    return replace(architecture, packed=packed)


def _is_dropped(name: str, config: Config, loader: Loader | None, facts: Config, stack: str | None) -> bool:
    """Whether a saved tensor is a buffer, or belongs to a part that the class does not build."""
    plain = numberless(name)
    if is_buffer(name) or name.endswith(_STATISTICS) or ".".join(plain.split(".")[-2:]) in facts.get("buffers", ()):
        return True
    place, text = layer_of(name), language_config(config)
    if place is None or place[0] != stack:
        return loader.ignores(name) if loader else component(name) == "mtp"
    # The layers for multi-token prediction are saved after the last one.
    is_counted = loader or number(text, "num_nextn_predict_layers", "num_kv_shared_layers")
    if (layers := number(text, "num_hidden_layers")) and is_counted:
        is_borrower = place[1] >= layers - number(text, "num_kv_shared_layers") and _KEYS_AND_VALUES.search(name)
        if place[1] >= layers or is_borrower:
            return True
    # transformers tries these patterns only on names that it does not expect, so they may match much else: layer 46 of
    # a model with 92, or `c_attn.bias` for `attn.bias`.
    return loader is not None and not name.endswith(".bias") and loader.ignores(plain.replace("#", "0"))


def _shapes(kept: Mapping[str, Loaded], saved: Mapping[str, Unpacked]) -> dict[str, Shape]:
    """The shape of each parameter. Saved tensors are joined into one, or one is split into parts, taken to be equal."""
    sources: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, (names, _) in kept.items():
        shape = saved[name].shape
        for index, target in enumerate(names):
            sources[target][name] = ((shape[0] + index) // len(names), *shape[1:]) if shape else ()
    converted = {target for names, is_converted in kept.values() if is_converted for target in names}
    return {
        name: _joined(parts) if name in converted else next(iter(parts.values())) for name, parts in sources.items()
    }


def _joined(parts: Mapping[str, Shape]) -> Shape:
    first, elements = next(iter(parts.values())), sum(map(math.prod, parts.values()))
    if not first or not elements:
        return first
    if experts := {found[1] for name in parts if (found := _EXPERT.search(name))}:
        return len(experts), elements // len(experts) // math.prod(first[1:]), *first[1:]
    return elements // math.prod(first[1:]), *first[1:]


def _modules(shapes: Mapping[str, Shape], facts: Config) -> dict[str, Module]:
    grouped: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        module, _, part = name.rpartition(".")
        grouped[module][part] = shape

    def kind_of(name: str, parts: Mapping[str, Shape]) -> str:
        """The table's kind, unless it has a config's other variant of the module, with another sort of weight."""
        listed, guess = facts.get("kinds", {}).get(numberless(name)), guessed_kind(name, parts)
        dimensions = len(parts.get("weight", ()))
        fits = listed == "other" or (dimensions > 2 if listed == "convolution" else dimensions == 2)
        return str(listed) if listed and fits else guess

    return {name: module_of(name, kind_of(name, parts), parts) for name, parts in sorted(grouped.items())}


def _with_head(modules: dict[str, Module], config: Config, loader: Loader | None, facts: Config) -> list[Module]:
    """Mark the output head, or add it. Of a head and embeddings that are tied, either or both may have been saved."""
    matrices = {name: module for name, module in modules.items() if len(module.shapes.get("weight", ())) == 2}
    if loader:
        tokens, name = facts.get("embeddings") or "model.embed_tokens", (loader.head or "").removesuffix(".weight")
    else:
        tokens, name = _guessed_ends(matrices)
    embeddings, head = matrices.get(tokens), matrices.get(name)
    if not name or (source := head or embeddings) is None:
        return list(modules.values())
    said = [part["tie_word_embeddings"] for part in (config, text_config(config)) if "tie_word_embeddings" in part]
    weight = {"weight": source.shapes["weight"]}
    if head is None:
        tied = loader is None or not said or any(said)
    else:
        tied = bool(said[0] if said else facts.get("tied"))
        if tied and loader and embeddings is None:
            modules = modules | {tokens: (embeddings := Module(tokens, "embedding", weight))}
        tied = tied and embeddings is not None and embeddings.shapes["weight"] == weight["weight"]
    shapes = {**(modules[name].shapes if name in modules else {}), **weight}
    return [*(module for module in modules.values() if module.name != name), Module(name, "head", shapes, tied=tied)]


def _guessed_ends(matrices: Mapping[str, Module]) -> tuple[str, str]:
    """The names of the token embeddings and the head in a model with custom code, where the head has any name."""
    weights = [f"{name}.weight" for name in matrices]
    tokens = (token_embeddings_of(weights) or "").removesuffix(".weight")
    shape = matrices[tokens].shapes["weight"] if tokens else None
    alike = (n for n, m in matrices.items() if m.kind == "linear" and m.shapes["weight"] == shape and not layer_of(n))
    return tokens, (head_of(weights) or "").removesuffix(".weight") or next(alike, "lm_head")
