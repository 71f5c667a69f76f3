"""Checks of each dataset's share of the training batches."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from expspec.core.findings import Finding, Table
from expspec.core.rules import Rule
from expspec.core.text import pluralize
from expspec.features import FEATURES
from expspec.plan.methods import method_of
from expspec.plan.mixture import weighted_shares
from expspec.record.events import Mixture, MixtureCounts
from expspec.sources.datasets import training_fields
from expspec.spec.model import Spec
from expspec.verify.context import Result, RunContext, check
from expspec.verify.frequencies import off_target

SHARES_KEPT = Rule(
    "mixture-shares-kept",
    reason="Each dataset's share is counted in the actual batches. Rows dropped for their length, or a data order "
    "that never reaches a dataset, change it silently.",
    fix="Check `sft.max_tokens` against each dataset, and that the rows are shuffled.",
)

_NOTABLE_SHARE_DROP = 0.05


@check(order=50)
def mixture_shares(context: RunContext) -> Iterator[Result]:
    mixture, spec = context.record.last(Mixture), context.launched.spec
    if mixture is None or not context.steps:
        return
    fields = training_fields(spec)
    counts = [event.sequences for event in context.record.events(MixtureCounts)]
    if any(len(figures) != len(fields) for figures in (mixture.rows, *counts)):
        yield SHARES_KEPT.unverified("The record's mixture has different datasets than the spec.", field="data.train")
        return
    columns = {"rows": mixture.rows, "kept": mixture.kept, "in_epoch": mixture.in_epoch, "usable": mixture.usable}
    parts = {field: {name: column[i] for name, column in columns.items()} for i, field in enumerate(fields)}
    seen = Counter(dict(zip(fields, map(sum, zip(*counts, strict=True)), strict=False)))
    if mixture.counted and not seen.total():
        yield SHARES_KEPT.unverified("The record does not say which datasets the steps used.", field="data.train")
        return
    if seen.total():
        message = f"{pluralize(seen.total(), 'sequence')} came from {pluralize(len(+seen), 'dataset')}."
        yield from list(_problems(parts, seen, spec)) or [SHARES_KEPT.ok(message, field="data.train")]
    basis = seen or Counter({field: part["in_epoch"] for field, part in parts.items()})
    report: list[dict[str, Any]] = []
    for (field, part), source in zip(parts.items(), spec.data.train, strict=True):
        share = basis[field] / (basis.total() or 1)
        figures = {"sequences": seen[field] if seen else None, "share": share, "steps": share * len(context.steps)}
        report.append({"field": field, "source": source.file or source.location, **part, **figures})
    yield {"mixture": report}
    rows = [
        (p["source"], p["rows"], p["kept"], p["in_epoch"], f"{p['share']:.1%}", f"{p['steps']:.1f}") for p in report
    ]
    title = (
        "Mixture" if seen or len(parts) == 1 else "Mixture (shares of an epoch's rows; the batches were not counted)"
    )
    yield Table(title, ("part", "rows", "kept", "per epoch", "share", "steps"), rows)


def _weights_decide(spec: Spec) -> bool:
    """Whether the weights alone determine the batches: no feature filters the rows, and none are grouped by length."""
    filtered = any(feature.filters_rows(spec) for feature in FEATURES)
    by_length = "length" in str(spec.trl.get("train_sampling_strategy"))
    return bool(weighted_shares(spec.data.train)) and not (filtered or by_length)


def _problems(parts: dict[str, dict[str, int]], seen: Counter[str], spec: Spec) -> Iterator[Finding]:
    """Compare the batches with the usable rows, and the usable rows with those that the trainer was given."""
    given, usable = (sum(part[name] for part in parts.values()) or 1 for name in ("in_epoch", "usable"))
    shares = {field: part["usable"] / usable for field, part in parts.items()}
    copies = method_of(spec).sequences_per_prompt  # a GRPO group is one sample
    drawn = Counter({field: sequences // copies for field, sequences in seen.items()})
    for field in off_target(shares, drawn)[:1] if _weights_decide(spec) else ():
        observed = seen[field] / seen.total()
        message = f"`{field}` gave {observed:.1%} of {seen.total():,} sequences; its weight asks {shares[field]:.1%}."
        yield SHARES_KEPT.fail(message, field=f"{field}.weight", expected=shares[field], observed=observed)
    for field, part in parts.items():
        asked = part["in_epoch"] / given
        if shares[field] < asked * (1 - _NOTABLE_SHARE_DROP):
            message = (
                f"{part['in_epoch'] - part['usable']:,} of the {part['in_epoch']:,} rows of `{field}` were dropped, "
                f"so its share fell from {asked:.1%} to {shares[field]:.1%}."
            )
            yield SHARES_KEPT.finding("warn" if part["usable"] else "fail", message, field=field)
        elif not seen[field]:
            message = f"The run ended before it reached a row of `{field}`."
            yield SHARES_KEPT.warn(message, fix="Train for longer, or raise the dataset's weight.", field=field)
