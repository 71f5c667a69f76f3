"""Validation of the weights and fractions of `data.train`."""

from collections.abc import Iterator

from expspec.core.findings import Finding, Table
from expspec.core.rules import Rule
from expspec.plan.context import ValidationContext, check
from expspec.plan.mixture import epoch_counts, kept_count
from expspec.plan.steps import source_rows
from expspec.sources.datasets import training_fields

WEIGHTS_APPLY = Rule(
    "mixture-weights-apply",
    reason="Weights set the relative shares of the datasets. Rows are repeated to reach them.",
    fix="Give every dataset in `data.train` a `weight`, or none.",
)

MANY_REPEATS, MOST_REPEATS = 10, 1000


@check
def mixture_weights_apply(context: ValidationContext) -> Iterator[Finding | Table]:
    parts, fields = context.spec.data.train, training_fields(context.spec)
    weighted = [f"{field}.weight" for field, part in zip(fields, parts, strict=True) if part.weight is not None]
    if weighted and len(parts) == 1:
        fix = "Remove it. To train on some of the rows, use `fraction`."
        yield WEIGHTS_APPLY.fail("`weight` has no effect with a single dataset.", fix=fix, field=weighted[0])
    elif 0 < len(weighted) < len(parts):
        lacking = next(field for field in fields if f"{field}.weight" not in weighted)
        yield WEIGHTS_APPLY.fail("Another dataset has a weight, and this one has none.", field=lacking)
    elif weighted and context.spec.data.sampling:
        fix = "Remove the weights, and give the shares in `data.sampling.prior`."
        yield WEIGHTS_APPLY.fail("`data.sampling` decides which rows are drawn.", fix=fix, field=weighted[0])
    elif (len(parts) > 1 or parts[0].fraction < 1) and (rows := source_rows(context.spec, context.inputs)):
        yield from _epoch(context, rows)


def _epoch(context: ValidationContext, rows: list[int]) -> Iterator[Finding | Table]:
    parts, table = context.spec.data.train, []
    counts = epoch_counts(parts, rows)
    for field, part, size, in_epoch in zip(training_fields(context.spec), parts, rows, counts, strict=True):
        kept, share = kept_count(part, size), in_epoch / (sum(counts) or 1)
        if in_epoch > MANY_REPEATS * kept:
            message = (
                f"To reach its share, each row of this dataset is repeated {in_epoch / kept:,.0f} times in an epoch."
            )
            fix = "Lower its weight, or subsample the larger datasets with `fraction`."
            status = WEIGHTS_APPLY.fail if in_epoch > MOST_REPEATS * kept else WEIGHTS_APPLY.warn
            yield status(message, fix=fix, field=f"{field}.weight")
        steps = "" if context.steps is None else f"{share * context.steps:.1f}"
        table.append((part.file or part.location, size, kept, in_epoch, f"{share:.1%}", steps))
    if context.spec.data.sampling is None:
        yield Table("Mixture", ("part", "rows", "kept", "per epoch", "share", "steps"), table)
