"""Whether an audited folder, and its base, are still what the run saw."""

from pathlib import Path

from expspec.core.findings import Finding
from expspec.core.hashing import sha256_path
from expspec.core.text import display_path
from expspec.verify.audit.layout import Layout, known_base
from expspec.verify.weights import check_export, check_sums
from expspec.verify.weights.evidence import BASE_MATCHES


def unchanged_files(layout: Layout) -> list[Finding]:
    """The folder against the hashes in its record and in any SHA256SUMS."""
    findings: list[Finding] = []
    if layout.record and layout.weights:
        from expspec.verify.audit.recorded import saved_hashes

        files = saved_hashes(layout.record, layout.step)
        findings += check_export(layout.weights, files, is_whole_list=layout.step is None) if files else ()
    for folder in dict.fromkeys(filter(None, (layout.root, layout.weights))):
        findings += check_sums(folder)
    return findings


def unchanged_base(layout: Layout, base: Path | None) -> list[Finding]:
    """The base against its hash in the record. A Hub snapshot is named by its commit, and gains files over time."""
    recorded = layout.record.inputs.hashes.get("model") if layout.record else None
    if base is None or recorded is None or base.parent.name == "snapshots" or sha256_path(base) == recorded:
        return []
    if base == known_base(layout):
        message = f"{display_path(base)} is no longer the model that the run started from."
        return [BASE_MATCHES.unverified(message, fix="Restore it, or name a true copy with --base.")]
    return [
        BASE_MATCHES.warn(
            f"The files of {display_path(base)} are not all those of the model that the run started from."
        )
    ]
