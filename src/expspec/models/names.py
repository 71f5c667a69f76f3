"""Classifying tensor names by model component, and matching them across wrappers and transformers versions."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Literal

VisionPart = Literal["tower", "projector"]
COMPONENTS = ("language", "embeddings", "vision", "audio", "mtp")

_WRAPPER = re.compile(
    r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.|"
    r"(?:^|(?<=^base_model\.model\.)|(?<=_orig_mod\.))(?:module\.)+"
)
_NESTING = re.compile(r"^(?:(?:base_model|model|language_model|text_model|transformer)\.)+")
_OLD_SPELLINGS = {
    "vision_tower.vision_model.": "vision_tower.",
    ".base_layer.": ".",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_TOKENS = re.compile(r"(^|\.)(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings|shared)\.weight$")
_BUFFER = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.(bias|causal_mask))$")
_TOWER = "visual|vision_tower|vision_model|vision_encoder|image_tower|vit"
_PROJECTOR = "merger|deepstack_merger_list|connector|multi_modal_projector|mm_projector|embed_vision|aligner"
VISION_PATTERNS: dict[VisionPart, str] = {
    # Qwen keeps its projectors inside the vision tower's module.
    "tower": rf"(?!(.*\.)?({_PROJECTOR})(\.|$))(.*\.)?({_TOWER})(\..*)?",
    "projector": rf"(.*\.)?({_PROJECTOR})(\..*)?",
}
"""Regular expressions for whole names, in the form that PEFT's `exclude_modules` takes."""
_PARTS = (
    ("mtp", re.compile(r"(^|\.)(mtp|nextn)[._]")),
    ("audio", re.compile(r"(^|[._])audio[._]")),
    # The tower, the projector, and tensors beside them such as LLaVA's `image_newline`.
    ("vision", re.compile(rf"(^|[._])({_TOWER}|{_PROJECTOR}|vision|image)([._]|$)")),
    ("embeddings", re.compile(r"(^|\.)(embed_\w+|\w*embeddings?|wte|wpe|lm_head|shared)\.")),
)


def component(name: str) -> str:
    """Which of `COMPONENTS` a tensor belongs to."""
    return next((part for part, pattern in _PARTS if pattern.search(name)), "language")


def vision_part(name: str) -> VisionPart | None:
    """Which part of the `vision` component a module or tensor belongs to, if any."""
    return next((part for part, pattern in VISION_PATTERNS.items() if re.fullmatch(pattern, name)), None)


def wrapper_in(name: str) -> str | None:
    """The prefix that torch.compile, DDP or FSDP added to the name, such as `_orig_mod.`."""
    found = _WRAPPER.search(name)
    return found[0] if found else None


def unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name)


def canonical(name: str) -> str:
    """Normalize a name, removing what differs between the classes and versions that can load one checkpoint."""
    name = _NESTING.sub("", unwrapped(name))
    for old, new in _OLD_SPELLINGS.items():
        name = name.replace(old, new)
    return name


def is_buffer(name: str) -> bool:
    """A constant that some versions of transformers save and others do not."""
    return bool(_BUFFER.search(name))


def is_head(name: str) -> bool:
    return bool(_HEAD.search(name)) and component(name) == "embeddings"


def head_of(names: Iterable[str]) -> str | None:
    return min(filter(is_head, names), key=len, default=None)


def token_embeddings_of(names: Iterable[str]) -> str | None:
    return min((n for n in names if _TOKENS.search(n) and component(n) == "embeddings"), key=len, default=None)


def match_names(names: Collection[str], base: Collection[str]) -> dict[str, str]:
    """Map each name to the base model's name for that tensor. A rename counts only if unambiguous on both sides."""
    matched = {name: name for name in names if name in base}

    def match_by(ours: Callable[[str], str], theirs: Callable[[str], str]) -> None:
        left = _unique((name for name in names if name not in matched), ours)
        taken = set(matched.values())
        right = _unique((name for name in base if name not in taken), theirs) if left else {}
        matched.update({name: right[key] for key, name in left.items() if key in right})

    match_by(canonical, canonical)
    match_by(_without_root, canonical)
    match_by(canonical, _without_root)
    return matched


def _without_root(name: str) -> str:
    """The canonical name without an architecture's own prefix, such as `bert.` or `gpt_neox.`."""
    return canonical(name).partition(".")[2]


def _unique(names: Iterable[str], key: Callable[[str], str]) -> dict[tuple[str, str], str]:
    groups = defaultdict(list)
    for name in names:
        groups[component(name), key(name)].append(name)
    return {key: group[0] for key, group in groups.items() if len(group) == 1}
