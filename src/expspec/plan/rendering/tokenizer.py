"""A model folder's chat templates, special tokens and tokenizer, as `AutoTokenizer` would load them."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from expspec.core.errors import RuleViolation
from expspec.core.hashing import stamps
from expspec.plan.rendering.errors import CannotRender
from expspec.plan.rendering.pipelines import AS_IN_THE_FILE, DEFAULT_TOKENS, rebuilt, tokenizer_class
from expspec.sources.model import read_config

_NAMED_TOKENS = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_UNSUPPORTED = ("sanitize_control_tokens", "fix_mistral_regex", "fast_tokenizer_files", "auto_map")
_READ = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")

NewTokens = tuple[tuple[str, ...], tuple[str, ...]]
"""The ordinary and the special tokens that the spec adds."""


class ModelTokenizer:
    """`special` has the named tokens, such as `eos_token`, and `templates` the chat templates by name."""

    def __init__(self, folder: Path, new_tokens: NewTokens) -> None:
        self.folder, self._new_tokens = folder, new_tokens
        self.config, self._settings = self._json("config.json"), self._json("tokenizer_config.json")
        if "added_tokens_decoder" not in self._settings:
            self._settings |= self._json("special_tokens_map.json")
        if self.config.get("vision_config") is not None:
            raise CannotRender("the model has a processor for images or audio")
        if option := next((name for name in _UNSUPPORTED if self._settings.get(name)), None):
            raise CannotRender(
                "the tokenizer has code of its own" if option == "auto_map" else f"the tokenizer sets `{option}`"
            )
        self._class = tokenizer_class(folder / "tokenizer.json", self.config, self._settings)
        if self._class not in DEFAULT_TOKENS:
            raise CannotRender(f"only transformers has the tokenizer's class, {self._class}")
        self._named = DEFAULT_TOKENS[self._class] | _named_tokens(self._settings)
        self.special = {name: _text(token) for name, token in self._named.items() if token is not None}
        self.templates = self._templates()

    @property
    def backend(self) -> Tokenizer:
        """Raises CannotRender if only text can be rendered."""
        if isinstance(self._loaded, str):
            raise CannotRender(self._loaded)
        return self._loaded

    @functools.cached_property
    def added(self) -> dict[int, str]:
        return {number: token.content for number, token in self.backend.get_added_tokens_decoder().items()}

    @functools.cached_property
    def _loaded(self) -> Tokenizer | str:
        if not (file := self.folder / "tokenizer.json").is_file():
            return "the model has no `tokenizer.json` here"
        try:
            tokenizer = Tokenizer.from_file(str(file))
            in_file = tokenizer.get_added_tokens_decoder()
            if self._class != AS_IN_THE_FILE:
                tokenizer = rebuilt(tokenizer, self._class, self._settings, self.special.get("unk_token"))
            self._add_tokens(tokenizer, in_file)
        except CannotRender as cause:
            return str(cause)
        except Exception as error:  # the library raises no narrower class
            return f"`tokenizer.json` cannot be read ({error})"
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = bool(self._settings.get("split_special_tokens"))
        return tokenizer

    def _add_tokens(self, tokenizer: Tokenizer, in_file: dict[int, AddedToken]) -> None:
        """Add the config's tokens, or else those of `tokenizer.json`; then the named ones; then the spec's."""
        settings, known = self._settings, tokenizer.get_added_tokens_decoder()
        listed = {int(number): _added(token) for number, token in settings.get("added_tokens_decoder", {}).items()}
        if "added_tokens_decoder" not in settings:
            listed = {n: AddedToken(text) for text, n in self._json("added_tokens.json").items()} | in_file
        tokenizer.add_tokens([token for n, token in sorted(listed.items()) if repr(known.get(n)) != repr(token)])
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
        named = [*(self._named.get(name) for name in _NAMED_TOKENS), *self._named.values()]
        present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokens = [token for token in (*named, *(extra if isinstance(extra, list) else ())) if token is not None]
        tokenizer.add_special_tokens([_added(token) for token in tokens if _text(token) not in present])
        tokenizer.add_tokens(list(self._new_tokens[0]))
        tokenizer.add_special_tokens(list(self._new_tokens[1]))

    def _templates(self) -> dict[str, str]:
        files = {file.stem: file for file in self.folder.glob("additional_chat_templates/*.jinja")}
        if (self.folder / "chat_template.jinja").is_file():
            files["default"] = self.folder / "chat_template.jinja"
        inline = self._settings.get("chat_template") or {}
        try:
            if files:
                return {name: file.read_text(encoding="utf-8") for name, file in files.items()}
            if isinstance(inline, list):
                inline = {entry["name"]: entry["template"] for entry in inline}
            return {"default": inline} if isinstance(inline, str) else {n: str(text) for n, text in inline.items()}
        except (OSError, UnicodeError, KeyError, TypeError, AttributeError):
            raise CannotRender("the model's chat template cannot be read") from None

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return read_config(self.folder / name) if (self.folder / name).is_file() else {}
        except RuleViolation:
            raise CannotRender(f"`{name}` cannot be read") from None


def load_tokenizer(folder: Path, new_tokens: NewTokens, listed: Sequence[str] = ()) -> ModelTokenizer:
    """`listed` names the files that the model has, of which the Hub's cache may lack some. Raises CannotRender."""
    listed = listed or os.listdir(folder)
    if "preprocessor_config.json" in listed:
        raise CannotRender("the model has a processor for images or audio")
    if "tekken.json" in listed:
        raise CannotRender("transformers may tokenize with `mistral-common`")
    needed = [name for name in listed if name in _READ[1:] or name.endswith(".jinja")]
    if absent := [name for name in needed if not (folder / name).is_file()]:
        raise CannotRender(f"`{absent[0]}` is not downloaded")
    files = [folder / name for name in (*_READ, "chat_template.jinja") if (folder / name).is_file()]
    return _cached(folder, new_tokens, tuple(stamps([*files, *folder.glob("*/*.jinja")]).items()))


@functools.lru_cache(maxsize=4)
def _cached(folder: Path, new_tokens: NewTokens, _stamps: Any) -> ModelTokenizer:
    return ModelTokenizer(folder, new_tokens)


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    extra = settings.get("extra_special_tokens")
    tokens = {name: value for name, value in settings.items() if name.endswith("_token")}
    tokens |= extra if isinstance(extra, dict) else {}
    return {name: token for name, token in tokens.items() if isinstance(token, str | dict | None)}


def _text(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _added(token: Any) -> AddedToken:
    flags = {name: token[name] for name in _FLAGS if name in token} if isinstance(token, dict) else {"special": True}
    return AddedToken(_text(token), **flags)
