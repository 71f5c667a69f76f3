"""The first and last values of a run's metrics, for the verdict."""

from collections.abc import Iterator

from expspec.verify.context import Result, RunContext, check
from expspec.verify.steps.trends import training_trends


@check(order=59)
def first_to_last(context: RunContext) -> Iterator[Result]:
    if context.steps:
        table, trends = training_trends(context.series)
        if table.rows:
            yield table
        yield {"trends": trends}
