"""Auditing a run: its log and its weights, combined into one report."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from expspec.core.errors import ExpspecError, RuleViolation
from expspec.core.findings import Finding, Report, Table, first_problem
from expspec.core.rules import Rule
from expspec.core.text import display_path
from expspec.record.purpose import require_real_run
from expspec.verify.audit.base import check_base, find_base, known_base, recorded_input
from expspec.verify.audit.history import was_watched, weight_history
from expspec.verify.audit.integrity import check_files
from expspec.verify.audit.layout import LOG_NAMES, Layout, find_adapter, locate
from expspec.verify.audit.steps import HAS_SIGNAL, StepEvidence, audit_series
from expspec.verify.health.policy import accepted_tables, judged, warnings_sentence
from expspec.verify.starting_point import StartingPoint
from expspec.verify.steps.from_log import LOG_READABLE, read_log
from expspec.verify.steps.rules import capitalized
from expspec.verify.weights import WeightEvidence, check_merge, check_weights
from expspec.verify.weights.evidence import CHANGED, FINITE
from expspec.weights.folder import holds_weights, is_only_adapter

NO_DRIFT = Rule(
    "change-comes-from-signal",
    reason="Weight decay, a KL or entropy term and amplified rounding error all change the weights without any "
    "training signal.",
    fix="Do not take a difference from the base as evidence of training.",
)


def audit(
    path: Path | str,
    base: Path | str | None = None,
    *,
    adapter: Path | str | None = None,
    log_only: bool = False,
    progress: bool = False,
) -> Report:
    """Check a run, model, adapter or log without a spec. `base` is a folder or REPO@REVISION.

    With `adapter`, check that a full model is the merge of `base` and that adapter, or compare an adapter with it.
    """
    if log_only and adapter is not None:
        raise ExpspecError("--adapter is about weights, and --log-only leaves them out.", fix="Drop one of the two.")
    require_real_run(Path(path), "audited")
    layout = locate(Path(path))
    if not (layout.weights or layout.log or layout.record):
        names = ", ".join([*LOG_NAMES, "TensorBoard events"])
        raise ExpspecError(
            f"{display_path(path)} holds neither weights nor a log ({names}).", fix="Name a run's folder."
        )
    if log_only:
        return _report(layout, None, _step_evidence(layout, moved=False, named=Path(path).is_file()), None)
    source = None if adapter is None else find_adapter(Path(adapter))
    folder = find_base(base) or known_base(layout)
    if source and not (layout.weights and is_only_adapter(layout.weights)):
        return _merge_report(layout, folder or known_base(source), source, progress)
    start = StartingPoint.for_audit(layout.record, source.weights if source else recorded_input(layout, "adapter"))
    weights = start.applied_to(_weights(layout, folder, start.adapter, progress))
    moved = any(finding.rule == CHANGED.id and finding.status == "pass" for finding in weights.findings)
    return _report(layout, folder, _step_evidence(layout, moved, named=layout.log == Path(path)), weights)


def audit_folder(run_dir: Path, base: Path | None) -> Report:
    """Like `audit`, but a folder without weights or a log is `unverified` instead of an error."""
    layout = locate(run_dir)
    if layout.weights or layout.log or layout.record:
        return audit(run_dir, base)
    return _report(layout, base, _step_evidence(layout, moved=False, named=False), _weights(layout, base, None, False))


def _weights(layout: Layout, base: Path | None, start: Path | None, progress: bool) -> WeightEvidence:
    if layout.weights is None:
        message = "There are no weights, and a healthy log does not show that they changed."
        fix = "Name the folder with the saved model, or check only the log with --log-only."
        return WeightEvidence([CHANGED.unverified(message, fix=fix)])
    is_watched = layout.record is not None and layout.step is None and was_watched(layout.record)
    weights = check_weights(
        layout.weights, base, start_adapter=start, progress=progress, guess_trainable=not is_watched
    )
    findings = [*check_files(layout), *check_base(layout, base), *weights.findings, *weight_history(layout)]
    return replace(weights, findings=findings)


def _step_evidence(layout: Layout, moved: bool, named: bool) -> StepEvidence:
    """Check the record or log. An unreadable log is an error if the user `named` that file, else `unverified`."""
    if layout.record:
        from expspec.verify.audit.recorded import audit_record

        return audit_record(layout.record, layout.step)
    if layout.log is None:
        return StepEvidence(
            [LOG_READABLE.unverified("There is no training log, so nothing shows that any step had signal.")]
        )
    try:
        log = read_log(layout.log, layout.step)
    except RuleViolation as violation:
        if named:
            raise
        return StepEvidence([replace(finding, status="unverified") for finding in violation.findings])
    return audit_series(log, weights_changed=moved)


def _report(layout: Layout, base: Path | None, steps: StepEvidence, weights: WeightEvidence | None) -> Report:
    log = layout.record.path if layout.record else layout.log
    if weights is None:
        evidence = {"log": log}
        summary = f"Log only, no weights examined. {_summary(steps.findings, capitalized(steps.summary) + '.')}"
        weights = WeightEvidence([])
        findings = steps.findings
    else:
        evidence = {"log": log, "weights": layout.weights, "base": base}
        findings = [*steps.findings, *_drift(steps, weights), *_with_cause(steps, weights)]
        findings = [judged(finding, steps.policy) for finding in findings]
        findings = list({(f.rule, f.status, f.message): f for f in findings}.values()) if layout.record else findings
        summary = _summary(findings, f"The run trained: {steps.summary}, and the weights changed.")
    tables = [_evidence_table(evidence), *steps.tables, *weights.tables, *accepted_tables(findings)]
    details = {"log_only": "weights" not in evidence, "evidence": evidence, **steps.details, **weights.details}
    updates = steps.updates
    if updates and updates.effective and not layout.record and _has(findings, CHANGED, "fail"):
        updates = replace(updates, effective=None)  # the steps had signal, but nothing shows that a weight moved
    return Report(findings, summary, updates, weights.totals, tables=tables, details=details)


def _merge_report(layout: Layout, base: Path | None, source: Layout, progress: bool) -> Report:
    if layout.weights is None or source.weights is None:
        raise ExpspecError(f"{display_path(layout.root)} has no merged model to compare with --adapter.")
    if base is None or not holds_weights(base):
        raise ExpspecError("A merge cannot be checked without its base's weights.", fix="Pass the base as --base.")
    checked = check_merge(layout.weights, base, source.weights, progress=progress)
    findings = [*check_files(layout), *checked.findings]
    evidence = {"weights": layout.weights, "base": base, "adapter": source.weights}
    summary = _summary(findings, "The model is the base plus the adapter. The adapter's training was not examined.")
    tables, details = [_evidence_table(evidence), *checked.tables], {"evidence": evidence, **checked.details}
    return Report(findings, summary, weights=checked.totals, tables=tables, details=details)


def _evidence_table(evidence: Mapping[str, Path | None]) -> Table:
    return Table("Evidence", ("", ""), [(name, display_path(path)) for name, path in evidence.items() if path])


def _summary(findings: list[Finding], healthy: str) -> str:
    problem = first_problem(findings)
    summary = problem.message.splitlines()[0] if problem else healthy
    return summary if problem and problem.status == "fail" else summary + warnings_sentence(findings)


def _has(findings: list[Finding], rule: Rule, status: str) -> bool:
    return any((finding.rule, finding.status) == (rule.id, status) for finding in findings)


def _drift(steps: StepEvidence, weights: WeightEvidence) -> Iterator[Finding]:
    moved = _has(weights.findings, CHANGED, "pass") and not _has(weights.findings, FINITE, "fail")
    if moved and _has(steps.findings, HAS_SIGNAL, "fail"):
        yield NO_DRIFT.fail(
            "The weights differ from the base although no step had signal. That is drift, from weight decay, "
            "a KL or entropy term or rounding error, unless the base is the wrong one."
        )


def _with_cause(steps: StepEvidence, weights: WeightEvidence) -> Iterator[Finding]:
    """The findings on the weights. If they are unchanged, the explanation depends on what the log shows."""
    for finding in weights.findings:
        if (finding.rule, finding.status) != (CHANGED.id, "fail"):
            yield finding
        elif _has(steps.findings, HAS_SIGNAL, "fail"):
            yield replace(finding, fix=None)
        elif _has(steps.findings, HAS_SIGNAL, "pass"):
            yield replace(
                finding,
                message=f"{finding.message}\nThe log is healthy, so the updates never reached the saved weights.",
                fix="Look for an optimizer over copies of the parameters, a merge that matched no module, or a save of "
                "the wrong model.",
            )
        else:
            yield finding
