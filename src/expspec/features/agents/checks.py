"""Checks of the recorded episodes: errors, length, history window, and the sum of the shaping rewards."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

from expspec.core.findings import Finding, Table
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.features.agents.rules import ENVIRONMENT_WORKS, FIELD, TOOL_FIX, TOOLS
from expspec.record.events import Episodes, EpisodeSummary, TaskPool
from expspec.spec.environment import Environment, Shaping
from expspec.verify.context import Result, RunContext, check

FOLLOWS_SPEC = Rule(
    "episodes-follow-contract",
    reason="Each recorded episode must respect `max_steps`, `history` and `order`, and all episodes of a group must "
    "have the same task and seed.",
    fix="Launch the run again.",
)
TELESCOPES = Rule(
    "shaping-telescopes",
    reason="Potential-based shaping obeys Σγᵗ·Fₜ = γᵀΦ(end) − Φ(start). If the terms do not, they change what the "
    "policy optimizes.",
    fix="Launch the run again.",
)
POTENTIAL_MOVES = Rule(
    "potential-varies",
    reason="A potential that no action changes makes the shaping a constant, which GRPO subtracts.",
    fix="Make `potential()` measure progress that the policy can make.",
)

Completed = list[tuple[int, EpisodeSummary]]
"""Episodes that ended without an error, each with its step."""


@check(order=35)
def episodes(context: RunContext) -> Iterator[Result]:
    grpo = context.launched.spec.grpo
    if grpo is None or grpo.environment is None or not context.steps:
        return
    events = context.record.events(Episodes)
    if not events:
        yield FOLLOWS_SPEC.unverified("The record holds no episode.", field=FIELD)
        return
    stepped = grpo.environment.protocol == "steps"
    completed = [(e.step, episode) for e in events for episode in e.episodes if episode.error is None]
    errors = sum((Counter(event.errors) for event in events), Counter[str]())
    attempts = sum(event.attempts for event in events)
    if not (context.stop and context.stop.rule == ENVIRONMENT_WORKS.id):
        yield judge_errors(errors, attempts, "episode" if stepped else "tool call")
    if completed:
        yield from _check_episodes(grpo.environment, completed, events, grpo.group_size)
    if completed and grpo.shaping:
        yield from _shaping(grpo.shaping, completed)
    yield from _summary(context, completed, attempts, errors.total(), "episodes" if stepped else "tool_calls")


@check(order=35)
def tool_calls(context: RunContext) -> Iterator[Result]:
    grpo = context.launched.spec.grpo
    if grpo is None or not grpo.tools or not context.steps:
        return
    events = context.record.events(Episodes)
    errors = sum((Counter(event.errors) for event in events), Counter[str]())
    attempts = sum(event.attempts for event in events)
    if events and not (context.stop and context.stop.rule == ENVIRONMENT_WORKS.id):
        finding = judge_errors(errors, attempts, "tool call", TOOLS)
        yield replace(finding, fix=TOOL_FIX) if errors else finding
    yield {"tools": {"calls": attempts, "errors": errors.total()}}


def judge_errors(errors: Counter[str], attempts: int, noun: str, field: str = FIELD) -> Finding:
    details = {"field": field, "observed": errors.total()}
    if not attempts:
        fix = "Tell the policy about the tools in the prompt, or start from a model that calls tools."
        return ENVIRONMENT_WORKS.warn("The policy never called a tool.", fix=fix, **details)
    if not errors:
        return ENVIRONMENT_WORKS.ok(f"None of {pluralize(attempts, noun)} had an error.", **details)
    message = (
        f"{errors.total():,} of {pluralize(attempts, noun)} had an error, most often {errors.most_common(1)[0][0]}."
    )
    return ENVIRONMENT_WORKS.finding("fail" if errors.total() == attempts else "warn", message, **details)


def _check_episodes(
    section: Environment, completed: Completed, events: list[Episodes], group_size: int
) -> Iterator[Finding]:
    if violation := next(_violations(section, completed, events, group_size), None):
        yield violation
    else:
        longest = max(episode.turns for _, episode in completed)
        yield FOLLOWS_SPEC.ok(
            f"{pluralize(len(completed), 'episode')} of up to {pluralize(longest, 'turn')}.", field=FIELD
        )
    if cut := sum(episode.ending == "context" for _, episode in completed):
        message = f"{cut:,} of {pluralize(len(completed), 'episode')} ended early, at the context length."
        yield FOLLOWS_SPEC.warn(message, fix="Lower `history`, or use smaller images.", field=f"{FIELD}.history")
    if section.coordinates and not any(episode.points for _, episode in completed):
        fix = "Call it in `step` for each point of an action, and check that the policy's actions parse."
        message = "The environment never called `to_pixels`, so `coordinates` did nothing."
        yield FOLLOWS_SPEC.warn(message, fix=fix, field=f"{FIELD}.coordinates")


def _violations(
    section: Environment, completed: Completed, events: list[Episodes], group_size: int
) -> Iterator[Finding]:
    for step, episode in completed:
        turns = episode.turns
        window = turns - 1 if section.history is None else min(turns - 1, section.history)
        comparisons = {
            "max_steps": (min(turns, section.max_steps), turns),
            "history": (window, episode.shown),
            "order": (section.order, episode.order or section.order),
        }
        for name, (expected, observed) in comparisons.items():
            if expected != observed:
                message = (
                    f"An episode of step {step} violated `{name}`: {observed}, where the contract gives {expected}."
                )
                yield FOLLOWS_SPEC.fail(message, field=f"{FIELD}.{name}", expected=expected, observed=observed)
    for event in events:
        starts = [(episode.task, episode.seed) for episode in event.episodes]
        if any(len(set(starts[first : first + group_size])) > 1 for first in range(0, len(starts), group_size)):
            yield FOLLOWS_SPEC.fail(f"A group of step {event.step} had several tasks or seeds.", field=FIELD)


def _shaping(shaping: Shaping, completed: Completed) -> Iterator[Finding]:
    """Check that the shaping terms, and the fp32 reward that the trainer got, match the potentials."""
    gamma = shaping.gamma
    for step, episode in completed:
        potentials, terms, turns = episode.potentials, episode.shaping, episode.turns
        if (len(potentials), len(terms)) != (turns + 1, turns if shaping.emit == "deltas" else 1):
            message = (
                f"An episode of step {step} has {pluralize(len(terms), 'shaping term')} for {pluralize(turns, 'turn')}."
            )
            yield TELESCOPES.fail(message, field="grpo.shaping.emit")
            return
        end = potentials[-1] if shaping.last_potential == "keep" else 0.0
        expected = gamma**turns * end - potentials[0]
        emitted = sum(gamma**index * term for index, term in enumerate(terms))
        tolerance = 1e-6 * max(map(abs, potentials))
        for observed in (emitted, math.nan if episode.paid is None else episode.paid):
            if not math.isclose(observed, expected, abs_tol=tolerance):
                message = f"At step {step}, Σγᵗ·Fₜ is {observed:.6g}, and γᵀΦ(end) − Φ(start) is {expected:.6g}."
                yield TELESCOPES.fail(message, field="grpo.shaping", expected=expected, observed=observed)
                return
    yield TELESCOPES.ok(
        f"Σγᵗ·Fₜ = γᵀΦ(end) − Φ(start) in all {pluralize(len(completed), 'episode')}.", field="grpo.shaping"
    )
    if all(len(set(episode.potentials)) == 1 for _, episode in completed):
        yield POTENTIAL_MOVES.warn(
            f"The potential never changed in {pluralize(len(completed), 'episode')}.", field="grpo.shaping"
        )


def _summary(context: RunContext, completed: Completed, attempts: int, errors: int, unit: str) -> Iterator[Result]:
    pool = context.record.last(TaskPool)
    figures: dict[str, Any] = {"tasks_requested": pool and pool.requested, "tasks_valid": pool and pool.valid}
    figures[unit] = attempts
    figures["errors"] = errors
    if marked := sum(episode.score_only for _, episode in completed):
        figures["score_only"] = marked
    if completed:
        figures["mean_turns"] = round(fmean(episode.turns for _, episode in completed), 2)
        figures["success"] = round(fmean(episode.success for _, episode in completed), 4)
    yield Table("Environment, in training", [name.replace("_", " ") for name in figures], [list(figures.values())])
    yield {"environment": figures}
