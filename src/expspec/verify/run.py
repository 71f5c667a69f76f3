"""A run against its contract."""

from pathlib import Path
from typing import Any

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding, Report, Table, WeightTotals, first_problem, verdict_of
from expspec.core.gates import about_training
from expspec.core.record import read_record
from expspec.core.text import count, shown
from expspec.plan.plan import plan_from_json
from expspec.spec.loader import Contract
from expspec.verify.case import Case, apply_checks
from expspec.verify.checks.lineage import leave_verdict
from expspec.verify.foreign import verify_foreign


def verify(contract: Contract, run_dir: Path, *, base: Path | None = None, progress: bool = False) -> Report:
    if not run_dir.is_dir():
        raise ExpspecError(f"{shown(run_dir)} is not a folder.", fix="Give the folder that the run wrote to.")
    record = read_record(run_dir)
    if record is None or not record.has_plan:
        return verify_foreign(contract, run_dir, base)
    case = Case(contract, plan_from_json(record.segments[-1].start["plan"], record.path), record, base, progress)
    try:
        results = apply_checks(case)
    except (KeyError, TypeError, AttributeError) as error:
        message = f"An event of the record is not as the job writes it ({type(error).__name__}: {error})."
        raise ExpspecError(
            message, fix="Restore the file from where the job wrote it.", file=shown(record.path)
        ) from error
    findings = contract.located(result for result in results if isinstance(result, Finding))
    leave_verdict(case, verdict_of(about_training(findings)))
    weights = next((result for result in results if isinstance(result, WeightTotals)), None)
    details: dict[str, Any] = {key: value for r in results if isinstance(r, dict) for key, value in r.items()}
    tables = [result for result in results if isinstance(result, Table)]
    problem, updates = first_problem(findings), record.updates
    summary = (
        problem.message.splitlines()[0]
        if problem
        else (
            f"{contract.spec.name} matched its contract, with {count(updates.effective or 0, 'effective update')} "
            f"in {count(updates.steps, 'step')}."
        )
    )
    return Report(findings, summary, updates, weights, contract.digest, tables, details | {"run_dir": str(run_dir)})
