"""Opening a run that expspec launched, and checking its record against the spec that it was launched with."""

from pathlib import Path

from expspec.core.errors import ExpspecError
from expspec.core.findings import Finding
from expspec.core.secrets import redact
from expspec.core.text import display_path
from expspec.plan.plan import Plan, plan_from_json
from expspec.record.purpose import require_real_run
from expspec.record.reader import Record, read_record
from expspec.spec.credentials import stored_secrets
from expspec.verify.checks.updates import RECORD_COMPLETE
from expspec.verify.context import RunContext, run_checks
from expspec.verify.unstarted import is_unstarted

# A run that missed `expect.min_score` still trained, which is all that `audit` asks.
_SCORE_THRESHOLD = "score-as-expected"


def launched_run(run_dir: Path) -> tuple[Record, Plan]:
    """The run's record, and the plan of its last launch."""
    require_real_run(run_dir, "used as one")
    record = read_record(run_dir)
    if record is None and run_dir.is_dir() and is_unstarted(run_dir):
        fix = "`expspec verify` says why."
        raise ExpspecError(f"The job in {display_path(run_dir)} has not started training.", fix=fix)
    if record is None or not record.has_plan:
        fix = "Give the folder that `expspec run` wrote. Use `expspec audit` for any other."
        raise ExpspecError(f"{display_path(run_dir)} is not a run that expspec launched.", fix=fix)
    return record, plan_from_json(record.segments[-1].start.plan, record.path)


def own_context(record: Record, base: Path | None = None) -> RunContext:
    """The context for checking a run against its own spec. Raises `ExpspecError` if the recorded plan is damaged."""
    plan = plan_from_json(record.segments[-1].start.plan, record.path)
    return RunContext(plan.contract, plan, record, base)


def record_problems(record: Record) -> list[Finding]:
    """The failed and unverified findings of the checks that read no weights, except for score thresholds."""
    try:
        context = own_context(record)
    except ExpspecError as error:
        return [damaged_plan(error)]
    findings = [result for _, result in run_checks(context, weights=False) if isinstance(result, Finding)]
    problems = [f for f in findings if f.status in ("fail", "unverified") and f.rule != _SCORE_THRESHOLD]
    return redact(problems, stored_secrets(context.spec))


def damaged_plan(error: ExpspecError) -> Finding:
    return RECORD_COMPLETE.unverified(str(error), file=error.findings[0].file)
