"""Checking that the weights to be served are the ones that the run trained."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding, first_problem
from expspec.core.text import display_path
from expspec.features.serving.fingerprint import Serving
from expspec.merge.adapter import merge
from expspec.record.events import Export
from expspec.record.names import MODEL
from expspec.verify.checks.export import starting_model
from expspec.verify.context import RunContext
from expspec.verify.weights import check_export, check_merge, check_sums


def verify_weights(
    context: RunContext, serving: Serving, log_progress: Callable[[str], None]
) -> tuple[Path | None, list[Finding]]:
    """Verify the weights, and return a LoRA run's base model and the findings.

    A merged model is built once and verified every time. Raises RuleViolation.
    """
    export, trained = context.record.last(Export), context.run_dir / MODEL
    if export is None:
        raise ExpspecError(
            f"The run in {display_path(context.run_dir)} has no final model.", fix="Let it finish first."
        )
    findings = _require_pass(check_export(trained, export.files, is_whole_list=True))
    if context.launched.spec.lora is None:
        return None, findings
    base, _ = starting_model(context)
    if base is None:
        fix = "Pass an identical copy with `--base`."
        raise ExpspecError("The model that the adapter was trained on is missing or has changed.", fix=fix)
    if serving.folder != trained and serving.folder.exists():
        checked = check_merge(serving.folder, base, trained, progress=context.progress)
        findings += _require_pass(
            [*check_sums(serving.folder), *checked.findings], f"Delete {display_path(serving.folder)}."
        )
    elif serving.folder != trained:
        log_progress(f"Merging the adapter into {display_path(serving.folder)}.")
        findings += _require_pass(merge(context.run_dir, serving.folder, base, progress=context.progress).findings)
    return base, findings


def _require_pass(findings: Sequence[Finding], fix: str | None = None) -> list[Finding]:
    if problem := first_problem(findings):
        raise RuleViolation(replace(problem, fix=fix or problem.fix))
    return list(findings)
