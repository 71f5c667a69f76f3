"""Finding credentials in a spec, to reject a new spec or to redact a stored one."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.secrets import (
    environment_secrets,
    flag_name,
    holds_secret,
    is_secret,
    redact_text,
    secrets_in,
)
from expspec.spec.fields import declared
from expspec.spec.model import Spec
from expspec.spec.tree import MAX_FAULTS, Node

NO_SECRET = Rule(
    "no-secret-in-spec",
    reason="A spec is committed, copied into bundles and published with runs.",
    fix="Remove the credential. Export it as an environment variable, and list its name in `target.secrets`.",
)

_PROSE = ("description", "serve.gates.prompt")
# Mappings whose keys are the names of columns, files, categories and packages.
_KEYED_BY_DATA = re.compile(r"(.*\.(columns|imports|files)|data\.sampling\.prior|stack)\..*")

Path = tuple[str | int, ...]


def secret_findings(root: Node) -> list[Finding]:
    """A finding for each value that contains a credential. The source line is left out."""
    hidden = environment_secrets()

    def found() -> Iterator[Finding]:
        for path, name, text in _values(root.plain(), (), ""):
            field = _field(path)
            is_key_secret = any(holds_secret(str(key), hidden) for key in path[-1:])
            if is_key_secret or is_secret(name, text) or holds_secret(text, hidden, prose=field in _PROSE):
                node = root
                for part in path:
                    node = node.child(part) or node
                field, place = redact_text(field, hidden), node.place.details() | {"snippet": None}
                yield NO_SECRET.fail(f"`{field}` holds a credential.", field=field, **place)

    return list(itertools.islice(found(), MAX_FAULTS))


def stored_secrets(*specs: Spec) -> list[str]:
    """The credentials in specs that were read back from a bundle or run, longest first."""
    found: set[str] = set()
    for spec in specs:
        for path, name, text in _values(spec.model_dump(mode="json", exclude_defaults=True), (), ""):
            found.update([text] if is_secret(name, text) else secrets_in(text, prose=_field(path) in _PROSE))
    return sorted(found, key=len, reverse=True)


def _values(value: Any, path: Path, name: str) -> Iterator[tuple[Path, str, str]]:
    """Each string value, with its path and its user-chosen key. The key is empty for the spec's own field names."""
    if isinstance(value, dict):
        for key, item in value.items():
            general = ".".join(part for part in (*path, key) if isinstance(part, str))
            is_ours = general in declared() or _KEYED_BY_DATA.fullmatch(general)
            is_pod_variable = general.startswith("target.kubernetes.") and general.endswith(".env.value")
            yield from _values(
                item, (*path, key), "" if is_ours else str(value.get("name")) if is_pod_variable else key
            )
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _values(item, (*path, index), (index and flag_name(value[index - 1])) or name)
    elif isinstance(value, str) and value:
        yield path, name, value


def _field(path: Path) -> str:
    return ".".join(f"{part!s:.80}" for part in path)
