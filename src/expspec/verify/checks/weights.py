"""Health checks of a recorded run's weights: the frozen ones, the trainable ones, and those of its checkpoints."""

import math
from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.record.events import Checkpoint, WeightState
from expspec.record.names import checkpoint_name
from expspec.record.reader import Record
from expspec.verify.context import Result, RunContext, check
from expspec.verify.weights.checkpoints import check_checkpoints
from expspec.verify.weights.movement import recorded_movement


@check(order=61, reads_weights=True)
def weights_are_healthy(context: RunContext) -> Iterator[Result]:
    yield from weight_health(context.record)


def weight_health(record: Record, until: int | None = None) -> Iterator[Finding]:
    """Check the whole run or, with `until`, its part up to that checkpoint."""
    last = math.inf if until is None else until
    effective = {step.step for step in record.steps if step.effective and step.step <= last}
    states = [state for state in record.events(WeightState) if state.step <= last]
    yield from recorded_movement(states, trained=until is None and record.finished and bool(effective))
    if effective:
        steps = [event.step for event in record.events(Checkpoint) if event.step <= last]
        yield from check_checkpoints({step: record.path.parent / checkpoint_name(step) for step in steps}, effective)
