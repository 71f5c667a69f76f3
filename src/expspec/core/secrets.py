"""Detecting and redacting credentials in specs, bundled files, the environment and all output.

A credential is a value in a provider's known format, or a value under a name that says it is one. A name that may
also mean something else, such as `token` or `cache_key`, counts only if its value looks randomly generated.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, Literal, TypeVar

T = TypeVar("T")
MASK = "[redacted]"

_CERTAIN_NAME = re.compile(
    r"(password|passwd|passphrase|apikey|apitoken|authtoken|accesstoken)s?$"
    r"|(^|_)(api|access|private|secret|account|subscription|license|signing|encryption)_keys?$|._secret$"
    r"|(^|_)(authorization|credentials?)$|(db|sql|ssh|smtp|proxy)_?(pwd|pass)$"
    r"|(^|_)(hf|hub|api|auth|access|refresh|bearer|github|gh|gitlab|session|slack|bot|tracking)_tokens?$"
)
_POSSIBLE_NAME = re.compile(r"(^|_)(key|token|secret|auth|pass|pwd|pat|cookie|sig|signature|bearer)$")
_NOT_A_CREDENTIAL = re.compile(
    r"(^|_)(eos|bos|pad|unk|sep|cls|mask|eot|stop|start|end|image|special|think|per|first|last|next)_token$"
    r"|(^|_)(cache|sort|answer|primary|public|pub|gpg|prompt|text|input|output|label|column|data|reward|metric|run"
    r"|score|id|split|group|task|question|solution|target|object|s3)_key$"
)
_KNOWN_FORMAT = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|\bgh[pousr]_[A-Za-z0-9]{30,}|\bgithub_pat_\w{30,}|\bglpat-[\w-]{20,}"
    r"|\bwandb_v1_\w{30,}|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\bAIza[\w-]{35}|\bxox[abprs]-[\w-]{10,}"
    r"|\bpypi-AgE[\w-]{40,}|\beyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?:[\w\s+/=:,\\-]{0,8000}?-----END [A-Z ]*PRIVATE KEY-----)?"
)
# These count where the value looks generated: `sk-` starts many ordinary names, and a URL's user is mostly `git`.
_IF_GENERATED = re.compile(
    r"\b(sk-[\w-]{20,})|\b(?:Bearer|Basic) ([\w.~+/=-]{16,})|://([^/\s:@]{16,400}):?(?:x-oauth-basic)?@"
    r"|\b(?:wandb|swanlab) login (?:--?\S+ ){0,4}[\"']?([\w-]{20,})"
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]{0,200}:([^/\s@]{1,400})@")
_PASSWORD_IN_COMMAND = re.compile(
    r"\bcurl\b[^\n;|]{0,200}? (?:-u|--user)[ =]?[\"']?[^\s:\"']+:([^\s\"']+)"
    r"|\b(?:sshpass|login)\b[^\n;|&]{0,200}? -p ?[\"']?([^\s\"']+)"
    r"|\b(?:aws_secret_access_key|aws_session_token|login \S+ password) [\"']?([^\s\"'=]+)"
)
_VALUE = r"(?:\"(?P<double>[^\"\n]{1,2000})\"|'(?P<single>[^'\n]{1,2000})'|(?P<bare>[^\s\"'&;,]{1,2000}))"
# `name=value` and `--name value`, as in a shell, a command line or a URL.
_SETTING = re.compile(
    rf"(?:(?<![\w-])--(?P<flag>[\w-]{{1,80}})[= ]|(?<![\w-])(?P<name>[A-Za-z_][\w-]{{0,80}})=)(?={_VALUE})"
)
# `name = value` and `name: value`, as in code, JSON and headers, where the value is often an expression or a word.
_ASSIGNMENT = re.compile(rf"(?<![\w-])(?P<name>[A-Za-z_][\w-]{{0,80}})[\"']?\]? ?[:=] ?(?={_VALUE})")
_HINT = re.compile(r"key|token|secret|pass|pwd|auth|credential|cookie|sig|pat\b|bearer", re.IGNORECASE)
_REFERENCE = re.compile(
    r"(\w+ )?(\$[A-Za-z_]\w*|(\$[{(]|`|\{|%\().*|<[\w -]+|<[^<>]*>|\[.*\])"
    r"|[A-Z]+(_[A-Z]+)+|--?[a-z-]+|(.)\5*|[\d.]{1,7}"
)
_PATH = re.compile(r"(~|\.{1,2})?/[\w.@/ -]*|[\w.@/-]+\.(json|pem|key|txt|ya?ml|toml|env)")
_PLACEHOLDER = re.compile(r"empty|none|null|true|false|dummy|unused|default|auto|not?[-_ ]\w+(-\w+)?|your[-_ ].*", re.I)


def is_secret_name(name: str) -> bool:
    """Whether a value under this name may be a credential. `eos_token` and `api_key_env` hold none."""
    return _certainty(name) is not None


def is_secret(name: str, value: str) -> bool:
    """Whether a setting holds a credential, and not a path to one, a variable's name or a placeholder."""
    certainty = _certainty(name)
    if certainty is None or _is_placeholder(value):
        return False
    return len(value) >= 4 if certainty == "certain" else _looks_generated(value)


def environment_secrets() -> list[str]:
    """The credentials among the environment's variables, longest first."""
    declared = os.environ.get("EXPSPEC_SECRETS", "").split(",")
    found = set()
    for name, value in os.environ.items():
        if name in declared and len(value) >= 6 and not _PATH.fullmatch(value):
            found.add(value)
        elif is_secret(name, value):
            found |= distinctive([value])
        elif "://" in value:
            found |= distinctive(secrets_in(value))
    return sorted(found, key=len, reverse=True)


def distinctive(values: Iterable[str]) -> set[str]:
    """The credentials that are safe to search for. Masking a password like `postgres` would mask ordinary text."""
    return {value for value in values if len(value) >= 8 and not re.fullmatch(r"[A-Za-z][a-z]{,11}", value)}


def secrets_in(text: str, *, prose: bool = False) -> list[str]:
    """The credentials in a text. In `prose`, which includes source code, `password=word` is not taken for one."""
    return [text[start:end] for start, end in _spans(text, prose)]


def holds_secret(text: str, hidden: Sequence[str] | None = None, *, prose: bool = False) -> bool:
    """Whether a text contains a credential. `hidden` lists known ones; by default those in the environment."""
    known = environment_secrets() if hidden is None else hidden
    return any(value in text for value in known) or any(_spans(text, prose))


def named_secrets(value: Any, name: str = "") -> Iterator[str]:
    """The credentials in nested settings. A list item that follows a `--flag` counts as that flag's value."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_secrets(item, str(key))
    elif isinstance(value, list | tuple):
        for before, item in zip([None, *value], value, strict=False):
            yield from named_secrets(item, flag_name(before) or name)
    elif isinstance(value, str):
        yield from [value] if is_secret(name, value) else secrets_in(value)


def flag_name(word: Any) -> str | None:
    """The name of a command-line flag: `api-key` for `--api-key`."""
    return word[2:] if isinstance(word, str) and re.fullmatch(r"--[\w-]+", word) else None


def redact_text(text: str, hidden: Sequence[str] | None = None, *, prose: bool = False) -> str:
    """Mask every credential. For many texts, call `environment_secrets` once and pass the result as `hidden`."""
    for value in environment_secrets() if hidden is None else hidden:
        text = text.replace(value, MASK)
    pieces, done = [], 0
    for start, end in sorted(_spans(text, prose)):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def redact_error(error: BaseException) -> str:
    """An exception's type and message, on one short line."""
    text = " ".join(redact_text(str(error)[:20_000]).split())[:400]
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def redact(value: T, hidden: Sequence[str] | None = None) -> T:
    """A copy of nested mappings, lists and dataclasses with every credential masked."""
    known = environment_secrets() if hidden is None else hidden

    def masked(item: Any, name: str) -> Any:
        if isinstance(item, str):
            return MASK if is_secret(name, item) else redact_text(item, known)
        if isinstance(item, Mapping):
            return {key: masked(inner, str(key)) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            items = [masked(inner, flag_name(before) or "") for before, inner in zip([None, *item], item, strict=False)]
            return tuple(items) if isinstance(item, tuple) else items
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{f.name: masked(getattr(item, f.name), "") for f in fields(item)})
        return item

    return masked(value, "")


@functools.lru_cache(maxsize=1024)
def _certainty(name: str) -> Literal["certain", "possible"] | None:
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[-100:])).lower()
    words = re.sub(r"_?\d+$", "", words)
    if _CERTAIN_NAME.search(words):
        return "certain"
    if not _POSSIBLE_NAME.search(words) or _NOT_A_CREDENTIAL.search(words):
        return None
    is_service_variable = name.isupper() and words.endswith(("_key", "_token"))
    return "certain" if is_service_variable else "possible"


def _is_placeholder(value: str) -> bool:
    is_base64 = re.fullmatch(r"[A-Za-z0-9/+]{40}", value) and _looks_generated(value)
    if _PATH.fullmatch(value) and not is_base64:
        return True
    return bool(_REFERENCE.fullmatch(value) or _PLACEHOLDER.fullmatch(value))


def _looks_generated(value: str) -> bool:
    """Whether a value looks random: a long run that mixes letters and digits, or cases. `qwen2-5-7b` does not."""
    if not re.fullmatch(r"[\w.~+/=%:-]+", value):
        return False
    if re.search(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", value, re.IGNORECASE):
        return True
    for run in re.findall(r"[A-Za-z0-9]{12,}", value):
        digits, changes = sum(map(str.isdigit, run)), len(re.findall(r"\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]", run))
        if changes * 4 >= len(run) or (len(run) >= 16 and 4 <= digits < len(run)):
            return True
    return False


def _spans(text: str, prose: bool) -> Iterator[tuple[int, int]]:
    yield from (match.span() for match in _KNOWN_FORMAT.finditer(text))
    for match in _IF_GENERATED.finditer(text):
        if _looks_generated(match[match.lastindex or 0]):
            yield match.span(match.lastindex or 0)
    for pattern in (_PASSWORD_IN_URL,) if prose else (_PASSWORD_IN_URL, _PASSWORD_IN_COMMAND):
        for match in pattern.finditer(text):
            if not _is_placeholder(match[match.lastindex or 0]) and match[match.lastindex or 0] != "x-oauth-basic":
                yield match.span(match.lastindex or 0)
    if not _HINT.search(text):
        return
    for match in _SETTING.finditer(text):
        name, value = match["flag"] or match["name"], match[match.lastgroup or 0]
        if is_secret(name, value) and (not prose or _is_literal_key(name, value)):
            yield match.span(match.lastgroup or 0)
    for match in _ASSIGNMENT.finditer(text):
        if _is_literal_key(match["name"], match[match.lastgroup or 0]):
            yield match.span(match.lastgroup or 0)


def _is_literal_key(name: str, value: str) -> bool:
    """Whether an assignment in code sets a credential. A bare `key` is usually a dictionary key, even if a hash."""
    return name != "key" and is_secret(name, value) and _looks_generated(value)
