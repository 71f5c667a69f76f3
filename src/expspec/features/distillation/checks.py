"""Checks that each row was scored by the teacher that it is routed to."""

from collections.abc import Iterator
from typing import Any

from expspec.core.findings import Table
from expspec.core.text import display_path, pluralize
from expspec.features.distillation.teachers import ROUTED, TEACHES, field_of, routes
from expspec.plan.methods import method_of
from expspec.record.events import InputsFound, TeacherRows, TeacherScores
from expspec.verify.context import Result, RunContext, check
from expspec.verify.rollouts import missing_rollouts, rollout_events


@check(order=36)
def rows_scored_by_their_teachers(context: RunContext) -> Iterator[Result]:
    grpo = context.launched.spec.grpo
    if grpo is None or not grpo.teachers or not context.steps:
        return
    events, owners = rollout_events(context, TeacherScores), routes(grpo)
    size = method_of(context.launched.spec).rollout_size
    problems = list(missing_rollouts(context, events, ROUTED, "grpo.teachers"))
    scores: dict[str, list[TeacherRows]] = {name: [] for name in grpo.teachers}
    for step, event in events.items():
        folders = _folders_at(context, event)
        if (rows := sum(group.rows for group in event.met)) != size:
            message = f"Teachers scored {rows:,} of the {size:,} rows of step {step}."
            problems.append(ROUTED.fail(message, fix="Launch the run again.", field="grpo.teachers"))
        for group in event.met:
            owner = owners.get(group.value)
            if owner is not None and group.scorer == folders.get(field_of(owner)):
                scores[owner].append(group)
                continue
            names = (f"`{name}`" for name in grpo.teachers if folders.get(field_of(name)) == group.scorer)
            scorer = next(names, display_path(group.scorer) if group.scorer else "no model")
            whose = f"that belong to `{owner}`" if owner else f"with the routing value {group.value!r}"
            message = f"At step {step}, {scorer} scored {pluralize(group.rows, 'row')} {whose}."
            problems.append(ROUTED.fail(message, fix="Launch the run again.", field="grpo.teachers"))
    totals = {name: _totals(teacher_scores) for name, teacher_scores in scores.items()}
    scored = sum(total["rows"] for total in totals.values())
    yield from problems[:3] or [ROUTED.ok(f"Each of {pluralize(scored, 'row')} was scored by its own teacher.")]
    for name, total in totals.items() if context.record.finished and not problems else ():
        if not total["rows"]:
            message = f"The run ended before it reached a row for `{name}`."
            yield ROUTED.warn(message, fix="Train for longer, or on more of its rows.", field=field_of(name))
        elif not total["taught_tokens"]:
            yield TEACHES.warn(f"Teacher `{name}` gave no training signal.", field=field_of(name))
    yield {"teachers": totals}
    yield Table(
        "Teachers (KL per token, from the student)",
        ("teacher", "rows", "tokens", "taught", "KL at first", "KL at last"),
        [(name, *(f"{v:,}" if isinstance(v, int) else _figure(v) for v in t.values())) for name, t in totals.items()],
    )


def _totals(scores: list[TeacherRows]) -> dict[str, Any]:
    """One teacher's totals. The KL of the first and last fifth shows whether the student moved towards it."""

    def kl(part: list[TeacherRows]) -> float | None:
        tokens = sum(group.tokens for group in part)
        return sum(float(group.kl) for group in part) / tokens if tokens else None

    fifth = max(1, len(scores) // 5)
    return {
        "rows": sum(group.rows for group in scores),
        "tokens": sum(group.tokens for group in scores),
        "taught_tokens": sum(group.taught for group in scores),
        "first_kl": kl(scores[:fifth]),
        "last_kl": kl(scores[-fifth:]),
    }


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _folders_at(context: RunContext, event: TeacherScores) -> dict[str, str]:
    """The model folders of the launch that wrote an event. After a resume they may be at other paths."""
    segment = next(s for s in context.record.segments if any(own is event for own in s.others))
    return inputs.paths if (inputs := segment.last(InputsFound)) else {}
