"""A table of estimated and measured peak memory. It never changes the verdict."""

from collections.abc import Iterator

from expspec.core.findings import Table
from expspec.plan.hardware.memory import gib
from expspec.record.events import MemoryEstimate, MemoryPeak
from expspec.verify.context import Result, RunContext, check

# Each measure, its label, and the figure of the estimate that it is compared with.
_MEASURES = {
    "allocated": ("in tensors", "allocated"),
    "reserved": ("reserved by torch", "reserved"),
    "resident": ("RAM that the process gained", "allocated"),
}


@check(order=80)
def memory_as_estimated(context: RunContext) -> Iterator[Result]:
    """Compare the last launch's peak with its own estimate, since a resume may use other hardware."""
    segment = next((segment for segment in reversed(context.record.segments) if segment.last(MemoryPeak)), None)
    if segment is None:
        return
    measured, estimate = dict(segment.events(MemoryPeak)[-1]), dict(segment.last(MemoryEstimate) or {})
    figures, rows = {}, []
    for measure, (label, counterpart) in _MEASURES.items():
        if measured[measure] is not None:
            expected = estimate.get(counterpart)
            figures[measure] = {"estimated": expected, "measured": measured[measure]}
            rows.append((label, "not estimated" if expected is None else gib(expected), gib(measured[measure])))
    yield Table("Peak memory on one device", ("", "estimated", "measured"), rows)
    yield {"memory": figures}
