"""The part of an audit that reads the steps of a log or a run record."""

from dataclasses import dataclass, field
from typing import Any

from expspec.core.findings import Finding, Table, Updates
from expspec.core.health_policy import HealthPolicy
from expspec.core.rules import Rule
from expspec.record.series import Series
from expspec.verify.health import check_health
from expspec.verify.health.policy import judged
from expspec.verify.steps.from_log import LOG_READABLE
from expspec.verify.steps.rules import (
    RuleNames,
    check_complete,
    check_ends_finite,
    check_updates,
    describe,
)
from expspec.verify.steps.signal import Signal, count_signal
from expspec.verify.steps.statistics import training_statistics
from expspec.verify.steps.trends import training_trends

HAS_SIGNAL = Rule(
    "log-shows-signal",
    reason="A trainer exits with 0 even if no step had a training signal: equal rewards, masked labels, a learning "
    "rate of 0.",
    fix="Check the learning rate, the labels and, for GRPO, that completions of one prompt get different rewards.",
)
MOSTLY_SIGNAL = Rule(
    "log-shows-steady-signal",
    reason="Momentum moves the weights on every step, so a run with signal on few steps looks fully trained.",
    fix="Use data or a reward that gives signal on more steps, or treat the run as a shorter one.",
)
AUDIT_NAMES = RuleNames(HAS_SIGNAL, MOSTLY_SIGNAL, LOG_READABLE, no_update="No effective update")


@dataclass(frozen=True)
class StepEvidence:
    """The results of the step checks. `summary` is a clause such as '18 of 20 steps had signal'."""

    findings: list[Finding]
    summary: str = ""
    updates: Updates | None = None
    tables: list[Table] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    policy: HealthPolicy = field(default_factory=HealthPolicy)


def audit_series(series: Series, *, weights_changed: bool = False) -> StepEvidence:
    signal = count_signal(series, weights_changed=weights_changed)
    findings = [
        *check_updates(series, signal, AUDIT_NAMES),
        *check_ends_finite(series),
        *check_health(series),
        *check_complete(series, AUDIT_NAMES),
        *series.warnings,
    ]
    findings = [judged(finding, series.policy) for finding in findings]
    table, statistics = training_statistics(series)
    first_to_last, trends = training_trends(series)
    tables = [one for one in (first_to_last, table) if one.rows]
    details = {"statistics": statistics, "trends": trends}
    return StepEvidence(findings, describe(series, signal), _updates(series, signal), tables, details, series.policy)


def _updates(series: Series, signal: Signal) -> Updates | None:
    """The step counts, with None for each one that a log does not show for certain."""
    steps = series.steps_taken
    if series.is_record:
        return Updates(steps, sum(bool(step.applied) for step in series.steps), signal.effective)
    if not series.numbered:
        return None
    none_effective = signal.causes and not signal.effective
    is_exact = not (signal.plausible or signal.doubt) and (series.has_every_step or none_effective)
    return Updates(steps, None if steps else 0, signal.effective if is_exact else None)
