"""Making sure that what a server is given to load is what the run trained."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError, Refusal
from expspec.core.findings import Finding, first_problem
from expspec.core.text import shown
from expspec.record.events import Export
from expspec.record.names import MODEL
from expspec.verify.audit.merging import merge
from expspec.verify.case import Case
from expspec.verify.checks.export import starting_model
from expspec.verify.serving import Serving
from expspec.verify.weights import check_export, check_sums, judge_merge


def prove_weights(case: Case, serving: Serving, say: Callable[[str], None]) -> tuple[Path | None, list[Finding]]:
    """The base, for a LoRA run, and the findings. A merge is made once and proved each time. Raises Refusal."""
    export, trained = case.record.last(Export), case.run_dir / MODEL
    if export is None:
        raise ExpspecError(f"The run in {shown(case.run_dir)} has no final model.", fix="Let it finish first.")
    findings = _sound(check_export(trained, export.files, is_whole_list=True))
    if case.launched.spec.lora is None:
        return None, findings
    base, _ = starting_model(case)
    if base is None:
        fix = "Name a true copy of it with `--base`."
        raise ExpspecError("The model that the adapter was trained on is not here, or has changed.", fix=fix)
    if serving.folder != trained and serving.folder.exists():
        proof = judge_merge(serving.folder, base, trained, progress=case.progress)
        findings += _sound([*check_sums(serving.folder), *proof.findings], f"Delete {shown(serving.folder)}.")
    elif serving.folder != trained:
        say(f"Merging the adapter into {shown(serving.folder)}.")
        findings += _sound(merge(case.run_dir, serving.folder, base, progress=case.progress).findings)
    return base, findings


def _sound(findings: Sequence[Finding], fix: str | None = None) -> list[Finding]:
    if problem := first_problem(findings):
        raise Refusal(replace(problem, fix=fix or problem.fix))
    return list(findings)
