"""`expspec verify`: checking a run against its spec."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Report, Table, WeightTotals, first_problem, verdict_of
from expspec.core.secrets import redact
from expspec.core.text import display_path, pluralize
from expspec.plan.extension import EXTENSION
from expspec.plan.plan import PLAN, plan_from_json, read_plan
from expspec.record.purpose import not_a_run, purpose_of
from expspec.record.reader import Record, read_record
from expspec.spec.credentials import stored_secrets
from expspec.spec.loader import Contract
from expspec.verify.context import RunContext, run_checks
from expspec.verify.foreign import verify_foreign
from expspec.verify.health.policy import accepted_tables, warnings_sentence
from expspec.verify.launched import damaged_plan, own_context
from expspec.verify.stored_verdict import store_verdict
from expspec.verify.unstarted import is_unstarted, verify_unstarted

JUDGES = {"smoke": "expspec.smoke.verdict", "probe": "expspec.probe.verdict"}
"""For each job that is not a run, the module whose `report(context)` judges it."""


def verify(contract: Contract, run_dir: Path, *, base: Path | None = None, progress: bool = False) -> Report:
    """Check a run. If `contract` is the spec that it was launched with, also store the verdict in its `model/`."""
    if not run_dir.is_dir():
        raise ExpspecError(f"{display_path(run_dir)} is not a folder.", fix="Give the folder that the run wrote to.")
    record = read_record(run_dir)
    if (record is None or not record.segments) and is_unstarted(run_dir):
        return verify_unstarted(contract, run_dir)
    if record and (purpose := purpose_of(record)) != "run":
        # Only its own bundle may ask, for the job's exit code. It says nothing about any spec's run.
        if contract.path.name != PLAN or read_plan(contract.path.parent).purpose != purpose:
            raise not_a_run(run_dir, purpose, "verified")
        return judge(record)
    if record is None or not record.has_plan:
        return verify_foreign(contract, run_dir, base)
    try:
        context = RunContext(
            contract, plan_from_json(record.segments[-1].start.plan, record.path), record, base, progress
        )
    except ExpspecError as error:
        return Report([damaged_plan(error)], str(error), record.updates, digest=contract.digest)
    by_check = run_checks(context)
    results = [result for _, result in by_check]
    findings = contract.located(result for result in results if isinstance(result, Finding))
    store_verdict(context, verdict_of(r for check, r in by_check if check.about_training and isinstance(r, Finding)))
    weights = next((result for result in results if isinstance(result, WeightTotals)), None)
    details: dict[str, Any] = {key: value for r in results if isinstance(r, dict) for key, value in r.items()}
    tables = [result for result in results if isinstance(result, Table)] + accepted_tables(findings)
    problem, updates = first_problem(findings), record.updates
    summary = (
        problem.message.splitlines()[0]
        if problem
        else (
            f"{contract.spec.name} matched its contract, with {pluralize(updates.effective or 0, 'effective update')} "
            f"in {pluralize(updates.steps, 'step')}.{warnings_sentence(findings)}"
        )
    )
    if not problem:  # an extension, early stopping, or the export of the best step
        extended = [finding.message for finding in findings if finding.rule == EXTENSION.id]
        summary = " ".join(filter(None, [summary, *extended, details.get("export", {}).get("note")]))
    report = Report(findings, summary, updates, weights, contract.digest, tables, details | {"run_dir": str(run_dir)})
    hidden = stored_secrets(contract.spec, context.launched.spec)
    return redact(report, hidden) if hidden else report


def judge(record: Record) -> Report:
    """The verdict on a smoke test or a probe. It is never stored."""
    purpose = purpose_of(record)
    report: Report = importlib.import_module(JUDGES[purpose]).report(own_context(record))
    return replace(report, details={**report.details, "run_dir": str(record.path.parent), "purpose": purpose})
