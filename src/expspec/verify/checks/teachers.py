"""Did each row meet its own teacher, and did dynamic sampling keep to its bound?"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from expspec.core.findings import Finding, Table
from expspec.core.rules import Rule
from expspec.core.text import count, listed, shown
from expspec.plan.batch import rollout_size
from expspec.plan.teachers import RETRIES_FILL, ROUTED, TEACHES, field_of, routes
from expspec.record.events import InputsFound, Resampling, StepEvent, TeacherRows, TeacherScores
from expspec.verify.case import Case, Result, check

E = TypeVar("E", bound=StepEvent)


@check(order=35)
def rows_met_their_teachers(case: Case) -> Iterator[Result]:
    grpo = case.launched.spec.grpo
    if grpo is None or not grpo.teachers or not case.steps:
        return
    events, owners, size = _of_each_rollout(case, TeacherScores), routes(grpo), rollout_size(case.launched.spec)
    problems = list(_gaps(case, events, ROUTED, "grpo.teachers"))
    meetings: dict[str, list[TeacherRows]] = {name: [] for name in grpo.teachers}
    for step, event in events.items():
        folders = _folders_at(case, event)
        if (rows := sum(met.rows for met in event.met)) != size:
            message = f"Teachers scored {rows:,} of the {size:,} rows of step {step}."
            problems.append(ROUTED.fail(message, fix="Launch the run again.", field="grpo.teachers"))
        for met in event.met:
            owner = owners.get(met.value)
            if owner is not None and met.scorer == folders.get(field_of(owner)):
                meetings[owner].append(met)
                continue
            names = (f"`{name}`" for name in grpo.teachers if folders.get(field_of(name)) == met.scorer)
            scorer = next(names, shown(met.scorer) if met.scorer else "no model")
            whose = f"that belong to `{owner}`" if owner else f"with the routing value {met.value!r}"
            message = f"At step {step}, {scorer} scored {count(met.rows, 'row')} {whose}."
            problems.append(ROUTED.fail(message, fix="Launch the run again.", field="grpo.teachers"))
    totals = {name: _totals(mets) for name, mets in meetings.items()}
    scored = sum(total["rows"] for total in totals.values())
    yield from problems[:3] or [ROUTED.ok(f"Each of {count(scored, 'row')} was scored by its own teacher.")]
    for name, total in totals.items() if case.record.finished and not problems else ():
        if not total["rows"]:
            message = f"The run ended before it reached a row for `{name}`."
            yield ROUTED.warn(message, fix="Train for longer, or on more of its rows.", field=field_of(name))
        elif not total["taught_tokens"]:
            yield TEACHES.warn(f"No token that `{name}` scored was signal.", field=field_of(name))
    yield {"teachers": totals}
    yield Table(
        "Teachers (KL per token, from the student)",
        ("teacher", "rows", "tokens", "taught", "KL at first", "KL at last"),
        [(name, *(f"{v:,}" if isinstance(v, int) else _figure(v) for v in t.values())) for name, t in totals.items()],
    )


def _totals(meetings: list[TeacherRows]) -> dict[str, Any]:
    """The first and the last fifth of a teacher's meetings show whether the student came nearer to it."""

    def kl(part: list[TeacherRows]) -> float | None:
        tokens = sum(met.tokens for met in part)
        return sum(float(met.kl) for met in part) / tokens if tokens else None

    fifth = max(1, len(meetings) // 5)
    return {
        "rows": sum(met.rows for met in meetings),
        "tokens": sum(met.tokens for met in meetings),
        "taught_tokens": sum(met.taught for met in meetings),
        "first_kl": kl(meetings[:fifth]),
        "last_kl": kl(meetings[-fifth:]),
    }


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _folders_at(case: Case, event: TeacherScores) -> dict[str, str]:
    """Where the launch that wrote an event had found its pinned models. A resume may find them elsewhere."""
    segment = next(s for s in case.record.segments if any(own is event for own in s.others))
    return inputs.paths if (inputs := segment.last(InputsFound)) else {}


@check(order=35)
def rollouts_filled(case: Case) -> Iterator[Result]:
    grpo = case.launched.spec.grpo
    if grpo is None or grpo.dynamic_sampling is None or not case.steps:
        return
    field, bound = "grpo.dynamic_sampling", grpo.dynamic_sampling.max_retries
    events = _of_each_rollout(case, Resampling)
    problems = list(_gaps(case, events, RETRIES_FILL, field))
    totals = Counter[str]()
    for step, event in events.items():
        short = event.kept < event.groups
        if event.retries > bound or (short and event.retries < bound):
            done = f"{event.kept} of {count(event.groups, 'group')} with signal"
            message = f"Step {step} had {done} after {count(event.retries, 'retry', 'retries')}; the bound is {bound}."
            problems.append(RETRIES_FILL.fail(message, fix="Launch the run again.", field=f"{field}.max_retries"))
        totals.update(rollouts=1, retries=event.retries, replaced=event.kept - event.at_first, unfilled=short)
    summary = f"{count(totals['retries'], 'retry', 'retries')} replaced {count(totals['replaced'], 'group')}"
    message = f"{summary}; {totals['unfilled']:,} of {count(totals['rollouts'], 'rollout')} kept groups without signal."
    mostly_short = 2 * totals["unfilled"] > totals["rollouts"] and not grpo.teachers  # who teach those groups too
    yield from problems[:3] or [RETRIES_FILL.finding("warn" if mostly_short else "pass", message, field=field)]
    figures = {name: int(totals[name]) for name in ("rollouts", "retries", "replaced", "unfilled")}
    yield {"dynamic_sampling": figures}
    yield Table("Dynamic sampling", ("rollouts", "retries", "groups replaced", "not filled"), [list(figures.values())])


def _of_each_rollout(case: Case, kind: type[E]) -> dict[int, E]:
    """By the first step that trained on the rollout."""
    return {event.step: event for event in case.record.events(kind) if event.step <= case.steps[-1].step}


def _gaps(case: Case, events: Collection[int], rule: Rule, field: str) -> Iterator[Finding]:
    assert case.launched.spec.grpo is not None
    every = case.launched.batch.updates_per_rollout * case.launched.spec.grpo.iterations
    if lacking := [step.step for step in case.steps if (step.step - 1) % every == 0 and step.step not in events]:
        message = f"The record says nothing of `{field}` at step {listed(lacking, 'and')}."
        yield rule.unverified(message, fix="Launch the run again.", field=field)
