"""Finding the base model of an audited folder, and checking that it is the one that training started from."""

import os
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding
from expspec.core.text import display_path
from expspec.verify.audit.layout import Layout
from expspec.verify.weights.evidence import BASE_MATCHES
from expspec.weights.folder import ADAPTER_CONFIG, holds_weights, is_adapter, read_json


def find_base(base: Path | str | None) -> Path | None:
    """The folder of a base that was named by its path, or on the Hub as REPO or REPO@REVISION."""
    if base is None:
        return None
    if Path(base).exists():
        return Path(base).parent if Path(base).is_file() else Path(base)
    from expspec.verify.audit.hub_base import parse_hub_name

    fix = "Name the base by its folder, or on the Hub as OWNER/NAME or OWNER/NAME@REVISION."
    model = parse_hub_name(str(base))
    if model and (cached := model.in_cache()):
        return cached
    if model is None or model.looks_like_a_path:
        raise ExpspecError(f"There is no folder {base}.", fix=fix)
    try:
        return model.download()
    except RuleViolation as violation:
        if model.revision:
            raise
        first = violation.findings[0]
        raise type(violation)(replace(first, message=f"There is no folder {base}. {first.message}")) from None


def known_base(layout: Layout) -> Path | None:
    """The base named by the record or by an adapter's config, if it is in a local folder or on the Hub."""
    if layout.record and layout.record.has_plan:
        from expspec.verify.audit.recorded import launched_base

        intact, altered = launched_base(layout.record)
        if intact or altered:
            return intact or altered
    if recorded := recorded_input(layout, "model"):
        return recorded
    if layout.weights is None or not is_adapter(layout.weights):
        return None
    try:
        config = read_json(layout.weights / ADAPTER_CONFIG)
        name, revision = config.get("base_model_name_or_path"), config.get("revision")
        if not (isinstance(name, str) and name):
            return None
        if holds_weights(Path(name)):
            return Path(name)
        from expspec.verify.audit.hub_base import adapter_base

        return adapter_base(name, revision if isinstance(revision, str) else None)
    except (RuleViolation, OSError, ValueError):
        return None


def recorded_input(layout: Layout, name: str) -> Path | None:
    """The folder of one of the run's inputs, if it is on this machine."""
    path = layout.record.inputs.paths.get(name) if layout.record else None
    return Path(path) if path and os.path.isdir(path) else None


def check_base(layout: Layout, base: Path | None) -> list[Finding]:
    """Compare the base with its recorded hash. A Hub snapshot is skipped, because its commit identifies it."""
    record = layout.record
    if base is None or base.parent.name == "snapshots" or not (record and "model" in record.inputs.hashes):
        return []
    from expspec.verify.audit.recorded import launched_base

    _, altered = launched_base(record, base)
    if altered is None:
        return []
    if base == known_base(layout):
        message = f"{display_path(base)} is no longer the model that the run started from."
        return [BASE_MATCHES.unverified(message, fix="Restore it, or pass an unchanged copy as --base.")]
    return [BASE_MATCHES.warn(f"Some files of {display_path(base)} differ from the model that the run started from.")]
