"""The verdict on a smoke test: whether the job ran. Nothing that random weights decide is held against it."""

from collections.abc import Iterator
from dataclasses import replace

from expspec.core.findings import Finding, Report, Table, first_problem
from expspec.features.agents.rules import ENVIRONMENT_WORKS
from expspec.features.evaluation.settings import EVALUATED
from expspec.plan.expectations import AS_ASKED, EFFECTIVE, JOB_RUNS, RESUMABLE, main_cause
from expspec.plan.smoke import is_on_target, real_job
from expspec.record.events import Episodes, Noted, Stop
from expspec.smoke.coverage import not_tried, tried
from expspec.verify.checks.continuity import DATA_ORDER, SCHEDULE
from expspec.verify.context import RunContext, run_checks
from expspec.verify.weights.adapter import FITS
from expspec.verify.weights.checksums import UNCHANGED
from expspec.verify.weights.evidence import FINITE
from expspec.verify.weights.loading import LOADS
from expspec.verify.weights.model import TENSORS_KEPT
from expspec.verify.weights.stopping import STOPS

# The rules of `verify` that hold for any weights. What the job itself reported counts too.
_JUDGED = (JOB_RUNS, AS_ASKED, SCHEDULE, DATA_ORDER, RESUMABLE, EVALUATED, ENVIRONMENT_WORKS)
_OF_THE_EXPORT = (UNCHANGED, FINITE, LOADS, TENSORS_KEPT, FITS, STOPS)
# With signal in the batch, these come from how the job is put together, and the real one would share them.
_STRUCTURAL_CAUSES = ("the gradient was zero", "the optimizer did not step")
_AGAIN = "Fix the cause, and run `expspec smoke` again."
_RANDOM_TEXT = "The completions are random text, which a real model can also write now and then."


def report(context: RunContext) -> Report:
    record, plan = context.record, context.launched
    real, on_target = real_job(plan), is_on_target(plan)
    findings = [_for_smoke(finding, context) for finding in (*_checked(context), *_updates(context))]
    done = dict(tried(record, plan.spec, on_target))
    left_out = dict(not_tried(record, real.spec, plan.spec, on_target))
    where = "its target" if on_target else "the CPU"
    problem = first_problem(findings)
    summary = f"Smoke test: {real.spec.name} runs on {where}, with a shrunken random model. Nothing real was trained."
    titled = {"Tried": done, "Not tried": {} if problem else left_out}
    return Report(
        findings,
        problem.message.splitlines()[0] if problem else summary,
        record.updates,
        tables=[Table(title, ("", ""), list(lines.items())) for title, lines in titled.items() if lines],
        details={"smoke": {"on_target": on_target, "of": real.contract.digest, "tried": done, "not_tried": left_out}},
    )


def _checked(context: RunContext) -> Iterator[Finding]:
    record = context.record
    reported = {event.finding.rule for event in record.events(Noted)} | {stop.rule for stop in record.events(Stop)}
    rules = reported | {rule.id for rule in (*_JUDGED, *_OF_THE_EXPORT)}
    calls = sum(event.attempts for event in record.events(Episodes))
    for _, finding in run_checks(context, weights=record.finished):
        if not isinstance(finding, Finding) or finding.rule not in rules or finding.accepted:
            continue
        if finding.rule == ENVIRONMENT_WORKS.id and not calls:  # `not_tried` says so
            continue
        if finding.rule == AS_ASKED.id and finding.status == "pass":  # these are the smoke test's values
            continue
        yield finding


def _updates(context: RunContext) -> Iterator[Finding]:
    steps = context.steps
    if not context.record.finished or any(step.effective for step in steps):
        return
    cause = main_cause(step.cause for step in steps)
    message = f"No step of the smoke test changed the weights: {cause}."
    if cause.startswith(_STRUCTURAL_CAUSES):
        yield EFFECTIVE.fail(message, fix="Check `lora.targets`, what is frozen, and any loss of your own.")
    else:
        yield EFFECTIVE.warn(
            message, fix="This may come from the random weights. Watch the first steps of the real run."
        )


def _for_smoke(finding: Finding, context: RunContext) -> Finding:
    """Give a finding a fix that applies here. A scorer that fails late only warns in a run, to save its weights."""
    if finding.rule == EVALUATED.id and finding.status == "warn":
        finding = replace(finding, status="fail", fix=_AGAIN)
    if "--resume" in (finding.fix or ""):
        return replace(finding, fix=_AGAIN)
    reads_completions = (finding.field or "").startswith(("grpo.rewards", "grpo.environment", "eval.scorer"))
    raised = " raised " in finding.message or finding.rule == ENVIRONMENT_WORKS.id
    if context.begin and reads_completions and raised and finding.status != "pass":
        return replace(finding, fix=" ".join(filter(None, [finding.fix, _RANDOM_TEXT])))
    return finding
