"""Applying a site's overlay to a Kubernetes object, much as a strategic merge patch does."""

from collections.abc import Mapping
from typing import Any

CONTAINER = "train"
STORAGE = "/expspec"
"""Where the claim or the volume is mounted, unless `target.storage` says otherwise."""


def overlaid(base: Any, overlay: Any) -> Any:
    """Mappings are merged, and null removes a key. Lists of mappings are merged by item. Anything else replaces."""
    if isinstance(overlay, Mapping):
        merged = dict(base) if isinstance(base, Mapping) else {}
        for key, value in overlay.items():
            merged[key] = overlaid(merged.get(key), value)
        return {key: value for key, value in merged.items() if value is not None}
    if not (isinstance(overlay, list) and overlay and all(isinstance(item, Mapping) for item in overlay)):
        return overlay
    items = list(base) if isinstance(base, list) else []
    positions = {_identity(item): index for index, item in enumerate(items) if _identity(item)}
    for item in overlay:
        if (index := positions.get(_identity(item))) is None:
            items.append(overlaid(None, item))
        else:
            items[index] = overlaid(items[index], item)
    return items


def _identity(item: Any) -> str:
    """A volume can be mounted twice, so a mount is known by its path."""
    return str(item.get("mountPath") or item.get("name") or "") if isinstance(item, Mapping) else ""
