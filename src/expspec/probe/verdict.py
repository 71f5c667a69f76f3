"""The report on a probe's folder. `expspec verify` gives it too, and so it is the exit code of a probe's job."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from expspec.core.findings import Finding, Report, first_problem
from expspec.core.secrets import redact
from expspec.core.text import display_path, pluralize
from expspec.features.agents.checks import judge_errors
from expspec.features.agents.rules import FIELD, TOOLS
from expspec.plan.expectations import JOB_RUNS
from expspec.probe.sample import Sample, spread_of
from expspec.probe.shortcuts import Shortcuts
from expspec.probe.signal import check_signal, signal_figures
from expspec.probe.tables import percentages, tables_of
from expspec.record.events import Episodes, Noted, Resampling, Stop, TeacherScores
from expspec.record.names import STOP_REQUEST
from expspec.record.probe import ProbeEnd, ProbeRollout
from expspec.record.reader import Segment
from expspec.record.writer import is_running
from expspec.spec.credentials import stored_secrets
from expspec.spec.grpo import Grpo
from expspec.verify.checks.updates import RECORD_COMPLETE
from expspec.verify.context import RunContext
from expspec.verify.health import check_sample
from expspec.verify.health.policy import accepted_tables, judged, warnings_sentence


def report(context: RunContext) -> Report:
    """Judge the last launch. A probe that is launched again starts over."""
    segment, grpo = context.record.segments[-1], context.launched.spec.grpo
    end, rollouts = segment.last(ProbeEnd), segment.events(ProbeRollout)
    findings, figures = list(_job_findings(context, segment)), None
    if rollouts and grpo:
        sample = Sample(rollouts)
        shortcuts = Shortcuts(sample, end or ProbeEnd(trials=[], errors=[]))
        health = check_sample(sample.series(context.record.path))
        findings += _environment_findings(grpo, segment)
        findings += check_signal(context, sample, is_complete=end is not None)
        findings += (judged(finding, context.spec.expect.health_policy) for finding in health)
        findings += shortcuts.check(masks_truncated=grpo.mask_truncated)
        figures = signal_figures(context, sample) | _figures(sample) | _feature_figures(grpo, segment)
        figures |= {"made_up_answers": shortcuts.figures(), "server": _server(context)}
    findings = context.contract.located(findings)
    tables = [*(tables_of(figures) if figures else ()), *accepted_tables(findings)]
    details = {"probe": figures, "run_dir": str(context.run_dir)}
    result = Report(
        findings, _summary(context, findings, figures), digest=context.contract.digest, tables=tables, details=details
    )
    hidden = stored_secrets(context.spec, context.launched.spec)
    return redact(result, hidden) if hidden else result


def _summary(context: RunContext, findings: list[Finding], figures: dict[str, Any] | None) -> str:
    if problem := first_problem(findings):
        return problem.message.splitlines()[0]
    assert figures is not None, "a probe without rollouts has a finding that says why"
    return (
        f"{context.spec.name}: {figures['groups_with_signal']:,} of {pluralize(figures['groups'], 'group')} had "
        f"signal. Expect {percentages(figures['interval'])} at the start of the run.{warnings_sentence(findings)}"
    )


def _job_findings(context: RunContext, segment: Segment) -> Iterator[Finding]:
    stops = {event.message: event.finding.restored() for event in segment.events(Stop)}
    yield from stops.values()
    yield from {(e.finding.rule, e.finding.message): e.finding.restored() for e in segment.events(Noted)}.values()
    done = len(segment.events(ProbeRollout))
    if context.record.damaged or (segment.last(ProbeEnd) and not done):
        message, line = "A part of the probe's record cannot be read.", next(iter(context.record.damaged), None)
        yield RECORD_COMPLETE.unverified(message, file=display_path(context.record.path), line=line)
    if stops or segment.last(ProbeEnd):
        return
    after = f"after {pluralize(done, 'rollout')}"
    if is_running(context.run_dir):
        yield JOB_RUNS.unverified(f"The probe is still going, {after}.", fix="Verify it when it has ended.")
    elif (context.run_dir / STOP_REQUEST).exists():
        yield JOB_RUNS.unverified(f"The probe was asked to stop {after}.", fix="Probe again, and let it finish.")
    else:
        message = f"The probe ended {after} without a result, as if it was killed or ran out of memory."
        yield JOB_RUNS.fail(message, fix="See what it printed. A probe needs the machines that the run needs.")


def _environment_findings(grpo: Grpo, segment: Segment) -> Iterator[Finding]:
    if events := segment.events(Episodes):
        errors = sum((Counter(event.errors) for event in events), Counter[str]())
        noun = "episode" if grpo.environment and grpo.environment.protocol == "steps" else "tool call"
        yield judge_errors(errors, sum(event.attempts for event in events), noun, TOOLS if grpo.tools else FIELD)


def _figures(sample: Sample) -> dict[str, Any]:
    tokens = [count for group in sample.groups for count in group.tokens]
    return {
        "rewards": sample.reward_statistics(),
        "reward": spread_of(sample.total(row) for group in sample.groups for row in group.scores),
        "truncated": fmean(flag for group in sample.groups for flag in group.truncated),
        "mean_tokens": fmean(tokens),
        "max_tokens": max(tokens),
        "seconds": fmean(rollout.seconds for rollout in sample.rollouts),
        "completions": [completion.model_dump() for completion in sample.ends()],
    }


def _feature_figures(grpo: Grpo, segment: Segment) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    if resamplings := segment.events(Resampling):
        figures["groups_before_retries"] = sum(event.at_first for event in resamplings)
    taught = [rows for event in segment.events(TeacherScores) for rows in event.met]
    if tokens := sum(rows.tokens for rows in taught):
        figures["teacher_kl"] = sum(rows.kl for rows in taught) / tokens
    events = segment.events(Episodes)
    if played := [episode for event in events for episode in event.episodes if episode.error is None]:
        success, turns = fmean(episode.success for episode in played), fmean(episode.turns for episode in played)
        figures["episodes"] = {"completed": len(played), "success": success, "turns": turns}
    elif grpo.tools or (grpo.environment and grpo.environment.protocol == "tools"):
        figures["tool_calls"] = sum(event.attempts for event in events)
    return figures


def _server(context: RunContext) -> dict[str, str] | None:
    server = context.launched.options.get("server")
    return {"url": server["url"], "model": server["model"]} if server else None
