"""Applying `expect.fail_on` and `expect.accept` to health findings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from expspec.core.findings import Finding, Table
from expspec.core.health_policy import HealthPolicy
from expspec.core.text import join_words, pluralize


def judged(finding: Finding, policy: HealthPolicy) -> Finding:
    """A warning as a failure or a pass, if the policy names its rule. Any other finding is returned as it is."""
    if finding.status != "warn":
        return finding
    if reason := policy.reason_for(finding.rule, finding.reward):
        return replace(
            finding, status="pass", message=f"{finding.message} Accepted: {reason}", accepted=reason, fix=None
        )
    if policy.fails_on(finding.rule):
        return replace(finding, status="fail", field=finding.field if finding.file else "expect.fail_on")
    return finding


def repeated(findings: Sequence[Finding]) -> list[Finding]:
    """The findings that repeat another, as when a health rule stopped the job and `verify` applies it again."""
    subjects = {(finding.rule, finding.reward) for finding in findings if finding.steps}
    kept: dict[tuple[str, str | None], Finding] = {}
    problems = [f for f in findings if (f.rule, f.reward) in subjects and f.status in ("warn", "fail")]
    for finding in sorted(problems, key=lambda f: (f.status != "fail", f.steps is None)):
        kept.setdefault((finding.rule, finding.reward), finding)
    return [finding for finding in problems if kept[finding.rule, finding.reward] is not finding]


def accepted_tables(findings: Iterable[Finding]) -> list[Table]:
    """A table of the accepted warnings, which would otherwise be hidden among the checks that passed."""
    rows = [(finding.rule, finding.message) for finding in findings if finding.accepted]
    return [Table("Accepted warnings", ("", ""), rows)] if rows else []


def warnings_sentence(findings: Iterable[Finding]) -> str:
    """The sentence that ends the summary of a run that passed with warnings, with a space before it."""
    rules = [finding.rule for finding in findings if finding.status == "warn"]
    return f" It has {pluralize(len(rules), 'warning')}: {join_words(dict.fromkeys(rules), 'and', 4)}." if rules else ""
