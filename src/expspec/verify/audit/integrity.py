"""Whether an audited folder, and its base, are still what the run saw."""

from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.hashing import sha256_path
from expspec.core.record import Record
from expspec.core.text import shown
from expspec.verify.audit.layout import Layout, recorded_input
from expspec.verify.weights import check_export, check_sums
from expspec.verify.weights.evidence import BASE_MATCHES


def unchanged_files(layout: Layout) -> list[Finding]:
    """The folder against the hashes in its record and in any SHA256SUMS."""
    findings = []
    if layout.record and layout.weights and (files := _recorded_hashes(layout.record, layout.step)):
        findings += check_export(layout.weights, files)
    for folder in dict.fromkeys(filter(None, (layout.root, layout.weights))):
        findings += check_sums(folder)
    return findings


def unchanged_base(layout: Layout, base: Path | None) -> list[Finding]:
    """The base against its hash in the record. A Hub snapshot is named by its commit, and gains files over time."""
    hashes = (layout.record.last("inputs") or {}).get("hashes") if layout.record else None
    recorded = hashes.get("model") if isinstance(hashes, dict) else None
    if base is None or recorded is None or base.parent.name == "snapshots" or sha256_path(base) == recorded:
        return []
    if base == recorded_input(layout, "model"):
        message = f"{shown(base)} is no longer the model that the run started from."
        return [BASE_MATCHES.unverified(message, fix="Restore it, or name a true copy with --base.")]
    return [BASE_MATCHES.warn(f"The files of {shown(base)} are not all those of the model that the run started from.")]


def _recorded_hashes(record: Record, step: int | None) -> dict[str, str | None]:
    """Of the export or of a checkpoint, whose optimizer state people delete to save space."""
    if step is None:
        files = (record.last("export") or {}).get("files")
        return files if isinstance(files, dict) else {}
    saves = [event.get("files") for event in record.events("checkpoint") if event.get("step") == step]
    files = saves[-1] if saves and isinstance(saves[-1], dict) else {}
    return {
        name: facts.get("sha256")
        for name, facts in files.items()
        if name.endswith((".safetensors", ".json", ".jinja")) and isinstance(facts, dict)
    }
