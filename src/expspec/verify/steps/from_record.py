"""Reading the steps of a run record into a series."""

from expspec.record.events import Begin, Evaluated, Step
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
        held_out=held_out_losses(record, until),
    )


def series_step(step: Step) -> SeriesStep:
    row = parse_row(step.metrics)
    if groups := step.metrics.get("groups"):
        row["flat_groups"] = 1 - step.metrics.get("groups_with_signal", groups) / groups
    return step_of(row)._replace(**{name: getattr(step, name) for name in _MEASURED})


def held_out_losses(record: Record, until: int | None = None) -> tuple[HeldOutLoss, ...]:
    evaluations = (event for event in record.events(Evaluated) if until is None or event.step <= until)
    losses = {event.step: event.mean for event in evaluations if event.scorer == "loss" and event.mean is not None}
    return tuple(HeldOutLoss(*item) for item in sorted(losses.items()))
