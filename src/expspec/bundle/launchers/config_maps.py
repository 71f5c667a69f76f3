"""Storing a bundle in ConfigMaps that are small enough for `kubectl apply`, and named by their contents."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from expspec.bundle.launchers.manifests import without_empty
from expspec.core.errors import ExpspecError
from expspec.core.hashing import sha256_listing

PART = ".expspec-part-"
"""A file that does not fit into one ConfigMap is stored as NAME.expspec-part-001 and so on. The pod joins them."""
# `kubectl apply` copies an object, as JSON, into an annotation of at most 262,144 bytes.
_JSON_BYTES = 250_000
_ENTRY_BYTES = 24
_PART_BYTES = (_JSON_BYTES - _ENTRY_BYTES) // 4 * 3
_BUNDLE_BYTES = 16 << 20


@dataclass
class ConfigMap:
    name: str
    texts: dict[str, str] = field(default_factory=dict)
    binaries: dict[str, str] = field(default_factory=dict)
    items: list[dict[str, str]] = field(default_factory=list)
    json_bytes: int = 0

    def document(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {**metadata, "name": self.name}, "immutable": True}
        return head | without_empty(data=self.texts, binaryData=self.binaries)

    def projection(self) -> dict[str, Any]:
        """Its entry among the sources of a projected volume."""
        return {"configMap": {"name": self.name, "items": self.items}}


def config_maps(job: str, files: Mapping[str, bytes]) -> list[ConfigMap]:
    """Pack the files. If any changes, every ConfigMap gets a new name, so a Job never mounts an older bundle."""
    if (size := sum(map(len, files.values()))) > _BUNDLE_BYTES:
        largest = max(files, key=lambda path: len(files[path]))
        message = (
            f"The bundle has {size:,} bytes, of which {largest} has {len(files[largest]):,}. Kubernetes stores it in "
            f"ConfigMaps, so it is limited to {_BUNDLE_BYTES >> 20} MiB."
        )
        raise ExpspecError(message, fix="Move large files out of the pinned code, and onto the volume.")
    version = sha256_listing({path: hashlib.sha256(content).hexdigest() for path, content in files.items()})[:10]
    maps: list[ConfigMap] = []
    for number, (path, value, is_text) in enumerate(_entries(files), 1):
        size, key = _json_bytes(value), f"file-{number}"
        chosen = next((other for other in maps if other.json_bytes + size <= _JSON_BYTES), None)
        if chosen is None:
            maps.append(chosen := ConfigMap(f"{job}-{version}-{len(maps) + 1}"))
        (chosen.texts if is_text else chosen.binaries)[key] = value
        chosen.items.append({"key": key, "path": path})
        chosen.json_bytes += size
    return maps


def _entries(files: Mapping[str, bytes]) -> Iterator[tuple[str, str, bool]]:
    """The path and stored value of each file or part, and whether the value is the text itself or Base64."""
    for path, content in sorted(files.items()):
        text = content.decode(errors="ignore")
        if text.encode() == content and _json_bytes(text) <= _JSON_BYTES:
            yield path, text, True
            continue
        parts = [content[start : start + _PART_BYTES] for start in range(0, len(content), _PART_BYTES)]
        for number, part in enumerate(parts, 1):
            yield f"{path}{PART}{number:03}" if len(parts) > 1 else path, base64.b64encode(part).decode(), False


def _json_bytes(value: str) -> int:
    """Go's JSON encoder also escapes `<`, `>` and `&`, as six bytes each."""
    return len(json.dumps(value)) - 2 + 5 * sum(map(value.count, "<>&")) + _ENTRY_BYTES
