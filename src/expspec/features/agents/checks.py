"""The recorded episodes against the contract: errors, length, window, and the sum of the shaping."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from expspec.core.findings import Finding, Table
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.features.agents.rules import ENVIRONMENT_WORKS, FIELD
from expspec.record.events import Episodes, EpisodeSummary, TaskPool
from expspec.spec.environment import Environment, Shaping
from expspec.verify.context import Result, RunContext, check

AS_CONTRACTED = Rule(
    "episodes-follow-contract",
    reason="Each recorded episode is held to `max_steps`, `history` and `order`, and each group to one task and seed.",
    fix="Launch the run again.",
)
TELESCOPES = Rule(
    "shaping-telescopes",
    reason="Potential-based shaping obeys Σγᵗ·Fₜ = γᵀΦ(end) − Φ(start). Terms that do not are another reward.",
    fix="Launch the run again.",
)
POTENTIAL_MOVES = Rule(
    "potential-varies",
    reason="A potential that no action changes makes the shaping a constant, which GRPO subtracts.",
    fix="Make `potential()` measure progress that the policy can make.",
)

Played = list[tuple[int, EpisodeSummary]]
"""Episodes that came to a proper end, each with its step."""


@check(order=35)
def episodes(context: RunContext) -> Iterator[Result]:
    grpo = context.launched.spec.grpo
    if grpo is None or grpo.environment is None or not context.steps:
        return
    events = context.record.events(Episodes)
    if not events:
        yield AS_CONTRACTED.unverified("The record holds no episode.", field=FIELD)
        return
    stepped = grpo.environment.protocol == "steps"
    played = [(e.step, episode) for e in events for episode in e.episodes if episode.error is None]
    errors = sum((Counter(event.errors) for event in events), Counter[str]())
    attempts = sum(event.attempts for event in events)
    if not (context.stop and context.stop.rule == ENVIRONMENT_WORKS.id):
        yield _errors(errors, attempts, "episode" if stepped else "tool call")
    if played:
        yield from _shape(grpo.environment, played, events, grpo.group_size)
    if played and grpo.shaping:
        yield from _shaping(grpo.shaping, played)
    yield from _summary(context, played, attempts, errors.total(), "episodes" if stepped else "tool_calls")


def _errors(errors: Counter[str], attempts: int, noun: str) -> Finding:
    details = {"field": FIELD, "observed": errors.total()}
    if not attempts:
        fix = "Tell the policy about the tools in the prompt, or start from a model that calls tools."
        return ENVIRONMENT_WORKS.warn("The policy never called a tool.", fix=fix, **details)
    if not errors:
        return ENVIRONMENT_WORKS.ok(f"None of {pluralize(attempts, noun)} met an error.", **details)
    message = (
        f"{errors.total():,} of {pluralize(attempts, noun)} met an error, most often {errors.most_common(1)[0][0]}."
    )
    return ENVIRONMENT_WORKS.finding("fail" if errors.total() == attempts else "warn", message, **details)


def _shape(section: Environment, played: Played, events: list[Episodes], group_size: int) -> Iterator[Finding]:
    if fault := next(_faults(section, played, events, group_size), None):
        yield fault
    else:
        longest = max(episode.turns for _, episode in played)
        yield AS_CONTRACTED.ok(
            f"{pluralize(len(played), 'episode')} of up to {pluralize(longest, 'turn')}.", field=FIELD
        )
    if cut := sum(episode.ending == "context" for _, episode in played):
        message = (
            f"{cut:,} of {pluralize(len(played), 'episode')} ended early, as the next prompt would not fit the model."
        )
        yield AS_CONTRACTED.warn(message, fix="Show fewer turns, or smaller images.", field=f"{FIELD}.history")
    if section.coordinates and not any(episode.points for _, episode in played):
        fix = "Call it in `step` for each point of an action, and see that the policy's actions parse."
        message = "The environment never called `to_pixels`, so `coordinates` did nothing."
        yield AS_CONTRACTED.warn(message, fix=fix, field=f"{FIELD}.coordinates")


def _faults(section: Environment, played: Played, events: list[Episodes], group_size: int) -> Iterator[Finding]:
    for step, episode in played:
        turns = episode.turns
        window = turns - 1 if section.history is None else min(turns - 1, section.history)
        comparisons = {
            "max_steps": (min(turns, section.max_steps), turns),
            "history": (window, episode.shown),
            "order": (section.order, episode.order or section.order),
        }
        for name, (expected, observed) in comparisons.items():
            if expected != observed:
                message = f"An episode of step {step} broke `{name}`: {observed}, where the contract gives {expected}."
                yield AS_CONTRACTED.fail(message, field=f"{FIELD}.{name}", expected=expected, observed=observed)
    for event in events:
        starts = [(episode.task, episode.seed) for episode in event.episodes]
        if any(len(set(starts[first : first + group_size])) > 1 for first in range(0, len(starts), group_size)):
            yield AS_CONTRACTED.fail(f"A group of step {event.step} had several tasks or seeds.", field=FIELD)


def _shaping(shaping: Shaping, played: Played) -> Iterator[Finding]:
    """Both the terms and what the trainer received, in fp32, must come to the sum that the potentials give."""
    gamma = shaping.gamma
    for step, episode in played:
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
        slack = 1e-6 * max(map(abs, potentials))
        for observed in (emitted, math.nan if episode.paid is None else episode.paid):
            if not math.isclose(observed, expected, abs_tol=slack):
                message = f"At step {step}, Σγᵗ·Fₜ is {observed:.6g}, and γᵀΦ(end) − Φ(start) is {expected:.6g}."
                yield TELESCOPES.fail(message, field="grpo.shaping", expected=expected, observed=observed)
                return
    yield TELESCOPES.ok(
        f"Σγᵗ·Fₜ = γᵀΦ(end) − Φ(start) in all {pluralize(len(played), 'episode')}.", field="grpo.shaping"
    )
    if all(len(set(episode.potentials)) == 1 for _, episode in played):
        yield POTENTIAL_MOVES.warn(
            f"The potential never changed in {pluralize(len(played), 'episode')}.", field="grpo.shaping"
        )


def _summary(context: RunContext, played: Played, attempts: int, errors: int, unit: str) -> Iterator[Result]:
    pool = context.record.last(TaskPool)
    figures: dict[str, Any] = {"tasks_requested": pool and pool.requested, "tasks_valid": pool and pool.valid}
    figures[unit] = attempts
    figures["errors"] = errors
    if marked := sum(episode.score_only for _, episode in played):
        figures["score_only"] = marked
    if played:
        figures["mean_turns"] = round(fmean(episode.turns for _, episode in played), 2)
        figures["success"] = round(fmean(episode.success for _, episode in played), 4)
    yield Table("Environment, in training", [name.replace("_", " ") for name in figures], [list(figures.values())])
    yield {"environment": figures}
