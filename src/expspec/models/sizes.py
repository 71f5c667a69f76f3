"""The sizes that activations depend on, read off the modules and the config of any model."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from expspec.models.layout import Architecture, Decoder, Module, Origin, Tower, UnknownArchitecture, section
from expspec.models.names import component

Config = Mapping[str, Any]

_IN_LAYER = re.compile(r"(.+?)\.(\d{1,6})(?:\.|$)")
_ATTENTION = re.compile(r"attn|attention")
_KEYS = re.compile(r"k_proj|key|wk|c_attn|W_pack|query_key_value|\w*(qkv|kv_[ab])\w*")
_ONE_EXPERT = re.compile(r"experts\.(\d+)\.")
_USUAL_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "linear_attention")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")
# transformers writes these activation functions out in several operations, each of which saves a tensor.
_UNFUSED_FUNCTIONS = {"gelu_new": 4, "gelu_fast": 6, "quick_gelu": 2, "xielu": 5}


def assemble(config: Config, modules: Sequence[Module], origin: Origin, *, exact: bool = True) -> Architecture:
    """The architecture with these modules. Raises UnknownArchitecture if there are none."""
    if not any(module.elements for module in modules):
        raise UnknownArchitecture("it has no tensors")
    sees = any(component(f"{module.name}.") == "vision" for module in modules if module.vision)
    tower = Tower(layers=0, hidden=0, mlp=0, patches_per_token=1) if sees else None
    decoder = _decoder(language_config(config), [module for module in modules if not module.vision])
    return Architecture(str(config.get("model_type")), tuple(modules), decoder, tower, origin, exact)


def language_config(config: Config) -> Config:
    """The language model's part of a config, also under the names that models with custom code give it."""
    return next(filter(None, (section(config, f"{key}_config") for key in ("text", "llm", "language"))), config)


def number(config: Config, *keys: str) -> int:
    """The first of these sizes that the config gives, or 0."""
    return next((value for key in keys if type(value := config.get(key)) is int and 0 < value <= 2**24), 0)


def layer_of(name: str) -> tuple[str, int] | None:
    """The list of layers that a module or tensor is in, such as `model.layers`, and its place there."""
    found = _IN_LAYER.match(name)
    return (found[1], int(found[2])) if found else None


def main_stack(sizes: Iterable[tuple[str, int]]) -> str | None:
    """The list of layers with the most elements."""
    totals = Counter[str]()
    for name, elements in sizes:
        if place := layer_of(name):
            totals[place[0]] += elements
    return max(totals, key=totals.__getitem__, default=None)


def _decoder(config: Config, modules: Sequence[Module]) -> Decoder:
    stack, by_index = main_stack((module.name, module.elements) for module in modules), defaultdict(list)
    for module in modules:
        if (place := layer_of(module.name)) and place[0] == stack:
            by_index[place[1]].append(module)
    layers = list(by_index.values()) or [[]]
    vocabulary, width = _vocabulary(modules)
    hidden = number(config, "hidden_size", "n_embd", "n_embed", "d_model") or width or 1
    heads, kv_heads, head_dim = _heads(config, hidden)
    attending = sum(map(_attends, layers))
    delta_rule = number(config, "linear_num_value_heads") * number(config, "linear_value_head_dim")
    active = number(config, *_EXPERTS_PER_TOKEN)
    mlps = [_mlp_width(layer, hidden, active) for layer in layers]
    kinds = config.get("layer_types")
    is_usual = all(kind in _USUAL_LAYERS for kind in kinds) if isinstance(kinds, list) else True
    is_usual &= bool(delta_rule) or not (isinstance(kinds, list) and "linear_attention" in kinds)
    latent = number(config, "kv_lora_rank")
    return Decoder(
        layers=len(layers),
        hidden=hidden,
        mlp=sum(mlps) // len(layers),
        heads=heads or 1,
        kv_heads=kv_heads or 1,
        head_dim=head_dim,
        vocabulary=vocabulary,
        norms=sum(m.kind == "other" and m.shapes.get("weight") == (hidden,) for m in layers[-1]) or 2,
        qk_norm=any(m.name.endswith((".q_norm", ".q_layernorm")) for layer in layers for m in layer),
        active_experts=active if any(map(_is_expert, modules)) else 0,
        linear_layers=len(layers) - attending,
        linear_width=delta_rule,
        windowed=bool(config.get("sliding_window") and config.get("use_sliding_window", True)),
        mlp_tensors=_mlp_tensors(config, layers[0], hidden),
        latent_cache=latent and latent + number(config, "qk_rope_head_dim"),
        has_usual_layers=bool(is_usual and heads and all(mlps) and all(_is_usual(x, delta_rule) for x in layers)),
    )


def _vocabulary(modules: Sequence[Module]) -> tuple[int, int]:
    """The shape of the head, or else of the largest embedding."""
    matrices = [module for module in modules if len(module.shapes.get("weight", ())) == 2]
    found = [m for m in matrices if m.kind == "head"] or [m for m in matrices if m.kind == "embedding"]
    rows, width = max((module.shapes["weight"] for module in found), default=(0, 0))
    return rows, width


def _heads(config: Config, hidden: int) -> tuple[int, int, int]:
    """The query heads, the key-value heads and their width."""
    heads = number(config, "num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
    if number(config, "kv_lora_rank"):  # latent attention expands keys and values for every head
        return heads, heads, sum(number(config, f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v")) // 2
    shares_one = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if shares_one else number(config, "num_key_value_heads", "num_kv_heads", "multi_query_group_num")
    return heads, kv_heads or heads, number(config, "head_dim", "kv_channels") or (hidden // heads if heads else 0)


def _attends(layer: Sequence[Module]) -> bool:
    """Whether a layer has softmax attention, and so a key-value cache. Gemma 3n's last layers have only queries."""
    leaves = (m.name.rpartition(".")[2] for m in layer if m.kind == "linear" and ".linear_attn." not in m.name)
    return any(leaf == "q_proj" or _KEYS.fullmatch(leaf) for leaf in leaves)


def _is_usual(layer: Sequence[Module], delta_rule: int) -> bool:
    """Whether a layer is attention or a gated delta rule, and an MLP or experts, with nothing else but norms."""
    others = [module for module in layer if not (delta_rule and ".linear_attn" in module.name)]
    if len(others) == len(layer) and not _attends(layer):
        return False
    unknown = (module for module in others if module.kind in ("convolution", "other"))
    return all(len(shape) < 3 and part != "A_log" for module in unknown for part, shape in module.shapes.items())


def _is_expert(module: Module) -> bool:
    return module.kind == "experts" or bool(_ONE_EXPERT.search(module.name))


def _mlp_linears(layer: Sequence[Module]) -> list[Module]:
    def inner_name(module: Module) -> str:
        return _IN_LAYER.sub("", module.name, 1)

    return [module for module in layer if module.kind == "linear" and not _ATTENTION.search(inner_name(module))]


def _mlp_width(layer: Sequence[Module], hidden: int, active: int) -> int:
    """The width that a token passes through: the inputs of the projections back to `hidden`. 0 if it is not known."""
    if not active and any(map(_is_expert, layer)):
        return 0
    width = 0
    for module in _mlp_linears(layer):
        (outputs, inputs), expert = module.shapes["weight"], _ONE_EXPERT.search(module.name)
        if outputs == hidden and (expert is None or int(expert[1]) < active):
            width += inputs
    stacked = [
        module.shapes["down_proj"] for module in layer if module.kind == "experts" and "down_proj" in module.shapes
    ]
    return width + sum(active * math.prod(shape[1:]) // hidden for shape in stacked)


def _mlp_tensors(config: Config, layer: Sequence[Module], hidden: int) -> int:
    """How many tensors of its width the MLP saves, apart from the input of its last projection."""
    function = str(
        next((config[k] for k in ("hidden_act", "activation_function", "hidden_activation") if k in config), "")
    )
    shapes = [module.shapes["weight"] for module in _mlp_linears(layer)]
    widened = sum(outputs for outputs, inputs in shapes if inputs == hidden != outputs)
    narrowed = sum(inputs for outputs, inputs in shapes if outputs == hidden != inputs)
    is_gated = not narrowed or widened > 1.5 * narrowed
    return _UNFUSED_FUNCTIONS.get(function, 1) + 2 * is_gated
