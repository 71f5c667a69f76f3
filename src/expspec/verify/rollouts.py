"""Events that a feature records once per rollout."""

from collections.abc import Collection, Iterator
from typing import TypeVar

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import join_words
from expspec.plan.methods import method_of
from expspec.record.events import StepEvent
from expspec.verify.context import RunContext

E = TypeVar("E", bound=StepEvent)


def rollout_events(context: RunContext, kind: type[E]) -> dict[int, E]:
    """The events of one kind, keyed by the first step that trained on each rollout."""
    return {event.step: event for event in context.record.events(kind) if event.step <= context.steps[-1].step}


def missing_rollouts(context: RunContext, events: Collection[int], rule: Rule, field: str) -> Iterator[Finding]:
    every = method_of(context.launched.spec).steps_per_rollout(context.launched.batch)
    if lacking := [step.step for step in context.steps if (step.step - 1) % every == 0 and step.step not in events]:
        message = f"The record says nothing of `{field}` at step {join_words(lacking, 'and')}."
        yield rule.unverified(message, fix="Launch the run again.", field=field)
