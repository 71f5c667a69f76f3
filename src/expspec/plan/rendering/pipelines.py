"""The tokenizer classes of transformers that take only the vocabulary from `tokenizer.json`.

They bring their own normalizer and pre-tokenizer, which can give other ids than the file's: SmolLM2's file splits
digits, and its class does not. `tools/tokenizer_table.py` writes the table of which model gets which class.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from expspec.plan.rendering.errors import CannotRender

AS_IN_THE_FILE = "TokenizersBackend"
_GENERIC = (AS_IN_THE_FILE, "PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")

_END = "<|endoftext|>"
_QWEN = {"unk_token": _END, "eos_token": _END, "pad_token": _END}
DEFAULT_TOKENS: dict[str, dict[str, str]] = {
    AS_IN_THE_FILE: {},
    "GPT2Tokenizer": {"unk_token": _END, "bos_token": _END, "eos_token": _END},
    "GPTNeoXTokenizer": {"unk_token": _END, "bos_token": _END, "eos_token": _END, "pad_token": "<|padding|>"},
    "Qwen2Tokenizer": _QWEN,
    "Qwen3_5Tokenizer": _QWEN,
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
}
"""Every class that is reproduced here, with the special tokens that it has unless the config names others."""

_QWEN_LETTERS = {"Qwen2Tokenizer": r"\p{L}", "Qwen3_5Tokenizer": r"\p{L}\p{M}"}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTERS]+|\p{N}| ?[^\sLETTERS\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


@functools.cache
def _table() -> dict[str, Any]:
    return dict(json.loads(Path(__file__).with_name("tokenizer_table.json").read_text()))


def tokenizer_class(file: Path, config: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """The class that `AutoTokenizer` chooses, given `tokenizer.json`, `config.json` and `tokenizer_config.json`."""
    model_type = str(config.get("model_type"))
    named = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    usual = next((name for name, types in _table().items() if model_type in types and name != "overridden"), None)
    if usual in _GENERIC:
        return AS_IN_THE_FILE
    chosen = (usual if model_type in _table()["overridden"] else named) or usual or named or AS_IN_THE_FILE
    if chosen == "LlamaTokenizer" and file.is_file() and b'"ByteLevel"' in file.read_bytes():
        return AS_IN_THE_FILE  # many such models name Llama's class by mistake
    return AS_IN_THE_FILE if chosen in _GENERIC else chosen


def rebuilt(saved: Tokenizer, name: str, settings: Mapping[str, Any], unknown: str | None) -> Tokenizer:
    """The tokenizer that this class makes of a saved one's vocabulary and post-processor, without added tokens."""
    is_sentencepiece = name in ("LlamaTokenizer", "GemmaTokenizer")
    if not isinstance(model := saved.model, models.BPE):
        raise CannotRender(f"`tokenizer.json` does not hold the BPE model that {name} expects")
    model.dropout, model.ignore_merges = None, False
    model.fuse_unk = model.byte_fallback = is_sentencepiece
    model.unk_token = unknown if name == "GemmaTokenizer" else None
    prefix = settings.get("add_prefix_space")
    live: Any = Tokenizer(model)
    live.normalizer = normalizers.Sequence([]) if name in ("GPT2Tokenizer", "LlamaTokenizer") else normalizers.NFC()
    live.decoder = decoders.ByteLevel()
    if is_sentencepiece:
        live.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    if name == "LlamaTokenizer":
        scheme = "never" if prefix is False else "always" if settings.get("legacy") else "first"
        live.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif name == "GemmaTokenizer":
        live.normalizer = normalizers.Replace(" ", "▁")
        live.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    elif name in _QWEN_LETTERS:
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS.replace("LETTERS", _QWEN_LETTERS[name])), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix), use_regex=False)
        live.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    else:
        live.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix))
    if name != "GPTNeoXTokenizer":
        live.post_processor = saved.post_processor
    return live
