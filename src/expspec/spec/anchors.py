"""Deduplicating the hashes that several functions share, with YAML anchors."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any


@dataclass(frozen=True)
class Value:
    """A function's `sha256` or `imports`. `file` is the function's, and `anchor` one that the value already has."""

    file: str
    content: Any
    anchor: str | None = None


def shared_texts(values: Sequence[Value], document: str) -> list[str]:
    """Each value as YAML, given in the order of the document. A repeat becomes an alias of its first occurrence."""
    distinct = {json.dumps(value.content): value for value in reversed(values)}
    repeats = Counter(json.dumps(value.content) for value in values)
    hashes = Counter(pair for value in values if not isinstance(value.content, dict) for pair in _hashes(value))
    hashes.update(pair for value in distinct.values() if isinstance(value.content, dict) for pair in _hashes(value))
    taken = {name for name in re.findall(r"&([^\s,\]}]+)", document) if not name.startswith("sha-")}
    taken |= {value.anchor for value in values if value.anchor}
    anchors: dict[Any, str] = {}

    def written(key: Any, text: str, is_shared: bool, name: str, existing: str | None = None) -> str:
        if key in anchors and existing is None:
            return f"*{anchors[key]}"
        if existing or not is_shared:  # the editor keeps an anchor that is there
            anchors.update({key: existing} if existing and key not in anchors else {})
            return text
        name = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")
        anchors[key] = next(n for n in (name, *(f"{name}-{i}" for i in range(2, len(taken) + 3))) if n not in taken)
        taken.add(anchors[key])
        return f"&{anchors[key]} {text}"

    def hash_text(file: str, digest: str, existing: str | None = None) -> str:
        key = (PurePosixPath(file).name, digest)
        return written(key, json.dumps(digest), hashes[key] > 1, f"sha-{key[0]}", existing)

    def mapping_text(value: Value) -> str:
        key = json.dumps(value.content)
        if key in anchors and value.anchor is None:
            return f"*{anchors[key]}"
        items = (
            f"{json.dumps(name, ensure_ascii=False)}: {hash_text(name, sha)}" for name, sha in value.content.items()
        )
        name = f"{PurePosixPath(value.file).stem}-imports"
        return written(key, f"{{{', '.join(items)}}}", repeats[key] > 1, name, value.anchor)

    return [mapping_text(v) if isinstance(v.content, dict) else hash_text(v.file, v.content, v.anchor) for v in values]


def _hashes(value: Value) -> Iterator[tuple[str, str]]:
    pairs = value.content.items() if isinstance(value.content, dict) else [(value.file, value.content)]
    return ((PurePosixPath(name).name, digest) for name, digest in pairs)
