"""Merging a LoRA adapter into its base. The output folder appears only after the result has been checked."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding, Report, first_problem
from expspec.core.staging import scratch_beside
from expspec.core.text import display_path, pluralize
from expspec.merge.lineage import merge_lineage, store_lineage, unverified_parts
from expspec.verify.audit.base import check_base, find_base, known_base
from expspec.verify.audit.integrity import check_files
from expspec.verify.audit.layout import find_adapter
from expspec.verify.weights.checksums import write_sums
from expspec.verify.weights.evidence import progress_bar
from expspec.verify.weights.merged import Parts, check_merge, read_parts
from expspec.verify.weights.model import KEEPS_UPDATE
from expspec.weights.dtypes import NAMES
from expspec.weights.merge import copy_side_files, update_config, write_weights
from expspec.weights.stop_tokens import add_stop_tokens


def merge(
    path: Path | str,
    out: Path | str,
    base: Path | str | None = None,
    *,
    dtype: str | None = None,
    progress: bool = False,
) -> Report:
    """Write base + adapter to the new folder `out`, which appears only once it has passed the merge audit.

    `path` is an adapter or a run that saved one; `dtype` is fp32, bf16 or fp16, by default the base's own.
    """
    out, layout = Path(out).resolve(), find_adapter(Path(path))
    stored = check_destination(out, dtype)
    folder = find_base(base) or known_base(layout)
    if folder is None or layout.weights is None:
        fix = "Pass the model that the adapter was trained on as --base DIR or --base REPO@REVISION."
        raise ExpspecError("The adapter's base is not on this machine.", fix=fix)
    try:
        checks = [*check_files(layout), *check_base(layout, folder)]
        require_no_problem(checks)
        parts = read_parts(folder, layout.weights)
        lineage = merge_lineage(out.name, "lora", folder, [layout.weights], {})
        with staged(out) as partial:
            _write(partial, folder, parts, stored, progress)
            checked = check_merge(partial, folder, layout.weights, progress=progress)
            require_no_problem(checked.findings)
            store_lineage(partial, lineage)
            write_sums(partial)
    except RuleViolation as violation:
        return nothing_written(violation)
    findings = [
        KEEPS_UPDATE.warn(f.message, fix="Merge with --dtype fp32, or serve the adapter unmerged.")
        if (f.rule, f.status) == (KEEPS_UPDATE.id, "warn")
        else f
        for f in (*checks, *checked.findings, *unverified_parts(lineage))
    ]
    summary = (
        f"Merged {pluralize(len(parts.adapter.modules), 'module')} into {display_path(out)}, and checked the result."
    )
    if parts.untied:
        summary += " The head is no longer tied to the embeddings, as the adapter changes them differently."
    details = {"out": out, "evidence": {"base": folder, "adapter": layout.weights}, "lineage": lineage.to_json()}
    return Report(findings, summary, weights=checked.totals, tables=checked.tables, details=details | checked.details)


def check_destination(out: Path, dtype: str | None) -> str | None:
    """Check the output folder and `--dtype`. Returns the safetensors name of the dtype, if one was given."""
    stored = {name: code for code, name in NAMES.items()}.get(str(dtype).lower())
    if dtype is not None and stored is None:
        raise ExpspecError(f"{dtype!r} is not a precision to merge into.", fix="Use fp32, bf16 or fp16.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ExpspecError(f"{display_path(out)} already exists and is not an empty folder.", fix="Name a new folder.")
    return stored


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A temporary folder that is renamed to `out` on success."""
    with scratch_beside(out) as partial:
        yield partial
        partial.replace(out)


def nothing_written(violation: RuleViolation) -> Report:
    problem = first_problem(violation.findings) or violation.findings[0]
    return Report(violation.findings, f"Nothing was written. {problem.message}")


def _write(out: Path, base: Path, parts: Parts, dtype: str | None, progress: bool) -> None:
    copy_side_files(out, base, parts.adapter.folder)
    add_stop_tokens(out, base)
    update_config(out, parts.plans, parts.base, untied=parts.untied, dtype=dtype)
    with progress_bar("Merging", progress) as bar:
        write_weights(out, parts.plans, parts.base, dtype, bar)


def require_no_problem(findings: list[Finding]) -> None:
    if first_problem(findings):
        raise RuleViolation(*findings)
