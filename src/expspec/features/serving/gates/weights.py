"""Making sure that what a server is given to load is what the run trained."""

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
from expspec.verify.weights import check_export, check_sums, judge_merge


def prove_weights(
    context: RunContext, serving: Serving, say: Callable[[str], None]
) -> tuple[Path | None, list[Finding]]:
    """The base, for a LoRA run, and the findings. A merge is made once and proved each time. Raises Refusal."""
    export, trained = context.record.last(Export), context.run_dir / MODEL
    if export is None:
        raise ExpspecError(
            f"The run in {display_path(context.run_dir)} has no final model.", fix="Let it finish first."
        )
    findings = _sound(check_export(trained, export.files, is_whole_list=True))
    if context.launched.spec.lora is None:
        return None, findings
    base, _ = starting_model(context)
    if base is None:
        fix = "Name a true copy of it with `--base`."
        raise ExpspecError("The model that the adapter was trained on is not here, or has changed.", fix=fix)
    if serving.folder != trained and serving.folder.exists():
        proof = judge_merge(serving.folder, base, trained, progress=context.progress)
        findings += _sound([*check_sums(serving.folder), *proof.findings], f"Delete {display_path(serving.folder)}.")
    elif serving.folder != trained:
        say(f"Merging the adapter into {display_path(serving.folder)}.")
        findings += _sound(merge(context.run_dir, serving.folder, base, progress=context.progress).findings)
    return base, findings


def _sound(findings: Sequence[Finding], fix: str | None = None) -> list[Finding]:
    if problem := first_problem(findings):
        raise RuleViolation(replace(problem, fix=fix or problem.fix))
    return list(findings)
