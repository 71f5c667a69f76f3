"""Reading the steps of a run record into a series."""

from expspec.core.health_policy import HealthPolicy
from expspec.record.events import Begin, EvalLoss, Evaluated, Step
from expspec.record.reader import Record
from expspec.record.series import HeldOutLoss, Series, SeriesStep
from expspec.verify.steps.metrics import number, parse_row, step_of

_MEASURED = ("step", "loss", "grad_norm", "learning_rate", "applied", "effective", "cause")


def recorded_series(record: Record, until: int | None = None) -> Series:
    """The recorded steps, up to step `until` if it is given."""
    steps = tuple(series_step(step) for step in record.steps if until is None or step.step <= until)
    # The callback may have been added to a script that then resumed from a checkpoint.
    first = 1 if record.has_plan else 1 + min((segment.resumed_from or 0 for segment in record.segments), default=0)
    last = until if until is not None and steps and record.has_plan else first + len(steps) - 1
    begin = record.last(Begin)
    return Series(
        record.path,
        steps,
        steps_taken=len(steps),
        is_record=True,
        expected_steps=range(first, last + 1),
        planned_steps=begin.steps if begin else None,
        damaged_lines=tuple(record.damaged),
        max_grad_norm=number(begin.observed.get("train.max_grad_norm")) if begin else None,
        held_out=_held_out_losses(record, until),
        exports_best=begin is not None and begin.observed.get("eval.export") == "best",
        resumed_at=() if record.has_plan else tuple(filter(None, (s.resumed_from for s in record.segments))),
        policy=_launched_policy(begin) if begin else HealthPolicy(),
    )


def series_step(step: Step) -> SeriesStep:
    row = parse_row(step.metrics)
    if groups := step.metrics.get("groups"):
        row["flat_groups"] = 1 - step.metrics.get("groups_with_signal", groups) / groups
    return step_of(row)._replace(**{name: getattr(step, name) for name in _MEASURED})


def held_out_loss(event: Evaluated | EvalLoss) -> HeldOutLoss | None:
    """The loss on the main held-out set, if that is what the event has."""
    if isinstance(event, EvalLoss):
        return HeldOutLoss(event.step, event.loss)
    if event.scorer != "loss" or event.dataset or event.mean is None:
        return None
    return HeldOutLoss(event.step, event.mean)


def _held_out_losses(record: Record, until: int | None) -> tuple[HeldOutLoss, ...]:
    events: list[Evaluated | EvalLoss] = [*record.events(Evaluated), *record.events(EvalLoss)]
    points = {point.step: point for point in map(held_out_loss, events) if point}
    return tuple(point for step, point in sorted(points.items()) if until is None or step <= until)


def _launched_policy(begin: Begin) -> HealthPolicy:
    fail_on, accept = begin.observed.get("expect.fail_on"), begin.observed.get("expect.accept")
    return HealthPolicy(
        tuple(map(str, fail_on)) if isinstance(fail_on, list) else (),
        {rule: str(reason) for rule, reason in accept.items()} if isinstance(accept, dict) else {},
    )
