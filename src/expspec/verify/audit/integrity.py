"""Checking that an audited folder's files have not changed since they were written."""

from expspec.core.findings import Finding
from expspec.verify.audit.layout import Layout
from expspec.verify.weights import check_export, check_sums


def check_files(layout: Layout) -> list[Finding]:
    """Compare the folder with the hashes in its record and in any SHA256SUMS."""
    findings: list[Finding] = []
    if layout.record and layout.weights:
        from expspec.verify.audit.recorded import saved_hashes

        files = saved_hashes(layout.record, layout.step)
        if files is not None:
            findings += check_export(layout.weights, files, is_whole_list=layout.step is None)
    for folder in dict.fromkeys(filter(None, (layout.root, layout.weights))):
        findings += check_sums(folder)
    return findings
