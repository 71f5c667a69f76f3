"""Checks that dynamic sampling filled each rollout, within its limit on retries."""

from collections import Counter
from collections.abc import Iterator

from expspec.core.findings import Table
from expspec.core.text import pluralize
from expspec.features.dapo.rules import RETRIES_FILL
from expspec.record.events import Resampling
from expspec.verify.context import Result, RunContext, check
from expspec.verify.rollouts import missing_rollouts, rollout_events


@check(order=37)
def rollouts_filled(context: RunContext) -> Iterator[Result]:
    grpo = context.launched.spec.grpo
    if grpo is None or grpo.dynamic_sampling is None or not context.steps:
        return
    field, bound = "grpo.dynamic_sampling", grpo.dynamic_sampling.max_retries
    events = rollout_events(context, Resampling)
    problems = list(missing_rollouts(context, events, RETRIES_FILL, field))
    totals = Counter[str]()
    for step, event in events.items():
        short = event.kept < event.groups
        if event.retries > bound or (short and event.retries < bound):
            done = f"{event.kept} of {pluralize(event.groups, 'group')} with signal"
            message = (
                f"Step {step} had {done} after {pluralize(event.retries, 'retry', 'retries')}; the limit is {bound}."
            )
            problems.append(RETRIES_FILL.fail(message, fix="Launch the run again.", field=f"{field}.max_retries"))
        totals.update(rollouts=1, retries=event.retries, replaced=event.kept - event.at_first, unfilled=short)
    summary = f"{pluralize(totals['retries'], 'retry', 'retries')} replaced {pluralize(totals['replaced'], 'group')}"
    message = (
        f"{summary}; {totals['unfilled']:,} of {pluralize(totals['rollouts'], 'rollout')} kept groups without signal."
    )
    mostly_short = 2 * totals["unfilled"] > totals["rollouts"] and not grpo.teachers  # teachers give every group signal
    yield from problems[:3] or [RETRIES_FILL.finding("warn" if mostly_short else "pass", message, field=field)]
    figures = {name: int(totals[name]) for name in ("rollouts", "retries", "replaced", "unfilled")}
    yield {"dynamic_sampling": figures}
    yield Table("Dynamic sampling", ("rollouts", "retries", "groups replaced", "not filled"), [list(figures.values())])
