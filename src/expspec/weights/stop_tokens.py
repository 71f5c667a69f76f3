"""The tokens at which a saved model stops generating, and the token with which it was trained to end a turn."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.models.layout import text_config
from expspec.weights.end_of_turn import closing_text
from expspec.weights.folder import config_of
from expspec.weights.merge import chat_template

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def generation_config(*folders: Path) -> dict[str, Any]:
    """The settings that `generate` would use, from the first folder that has any."""
    for folder in folders:
        if (folder / GENERATION_CONFIG).exists():
            return config_of(folder, GENERATION_CONFIG)
        if config := config_of(folder):
            sections = (text_config(config), config)
            return {key: section[key] for section in sections for key in _ID_KEYS if section.get(key) is not None}
    return {}


def stop_ids(settings: Mapping[str, Any]) -> list[int]:
    ids = settings.get("eos_token_id")
    return [token for token in (ids if isinstance(ids, list) else [ids]) if type(token) is int]


def end_of_turn(*folders: Path, trusted: bool = False, in_chat: bool = True) -> dict[str, int]:
    """The special tokens that follow an answer, in order, with their ids. Empty if that cannot be known.

    They are those of the chat template or, for plain text, the tokenizer's EOS token. The template and the tokenizer
    each come from the first folder that has one.
    """
    folder = next((folder for folder in folders if (folder / TOKENIZER_CONFIG).is_file()), None)
    if folder is None:
        return {}
    settings = config_of(folder, "special_tokens_map.json") | config_of(folder, TOKENIZER_CONFIG)
    named = {key: _content(value) for key, value in settings.items() if key.endswith("_token") and _content(value)}
    template = _template(folders) if in_chat else ""
    closing = closing_text(template, named, trusted=trusted) if template else named.get("eos_token", "")
    added = _added_tokens(folder, settings) if closing.strip() else {}
    present = sorted((token for token in added if token.strip() and token in closing), key=len, reverse=True)
    return {token: added[token] for token in re.findall("|".join(map(re.escape, present)), closing)} if present else {}


def add_stop_tokens(folder: Path, base: Path, *, trusted: bool = False) -> None:
    """Make the folder's generation config stop at the end of a turn, and at the tokenizer's EOS token.

    A folder without a config of its own, as an adapter's is, gets the base's if a token has to be added to it.
    """
    settings = generation_config(folder, base)
    stops = stop_ids(settings)
    endings = (end_of_turn(folder, base, trusted=trusted, in_chat=in_chat) for in_chat in (True, False))
    last = dict.fromkeys([*tokens.values()][-1] for tokens in endings if tokens)
    if lacking := [token for token in last if token not in stops]:
        settings["eos_token_id"] = [*stops, *lacking]
        settings.pop("_from_model_config", None)  # it would let a loader rebuild these settings from config.json
        (folder / GENERATION_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _template(folders: tuple[Path, ...]) -> str:
    try:
        template = next(filter(None, map(chat_template, folders)), None)
    except RuleViolation:
        return ""
    if isinstance(template, list):  # several, by name
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) else ""


def _content(token: Any) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""


def _added_tokens(folder: Path, settings: Mapping[str, Any]) -> dict[str, int]:
    listed = settings.get("added_tokens_decoder")
    if isinstance(listed, dict) and listed:
        return {_content(token): int(number) for number, token in listed.items() if re.fullmatch("[0-9]{1,9}", number)}
    tokens = _listed_in(folder / "tokenizer.json")
    return {
        _content(token): token["id"] for token in tokens if isinstance(token, dict) and type(token.get("id")) is int
    }


def _listed_in(path: Path) -> list[Any]:
    """The `added_tokens` of a tokenizer.json. They precede the vocabulary, which is far too large to parse for them."""
    if not path.is_file():
        return []
    with path.open("rb") as file:
        text = file.read(2**24).decode(errors="replace")
    start = re.search(r'"added_tokens"\s*:\s*(?=\[)', text)
    try:
        return list(json.JSONDecoder().raw_decode(text, start.end())[0]) if start else []
    except (ValueError, RecursionError):
        return []
