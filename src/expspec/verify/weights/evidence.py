"""The result of a weight audit, and the rules and tables that full models, adapters and merges share."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding, Table, WeightTotals
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.models.names import COMPONENTS
from expspec.weights.change import Change, total
from expspec.weights.classes import component_of
from expspec.weights.folder import is_only_adapter, read_headers
from expspec.weights.header import READABLE, TensorInfo
from expspec.weights.stream import Progress

CHANGED = Rule(
    "weights-changed",
    reason="A run can take every step, log a healthy loss and save the weights that it started from.",
    fix="Check the learning rate, which parameters are trainable and in the optimizer, and how the model was saved.",
)
FINITE = Rule(
    "weights-finite",
    reason="One NaN spreads through the model, and the trainer then logs the loss as 0 and goes on.",
    fix="Go back to the last finite checkpoint; lower the learning rate, or use bf16 in place of fp16.",
)
BASE_MATCHES = Rule(
    "base-matches",
    reason="A difference from some other model says nothing about training.",
    fix="Compare with the exact model that training started from.",
)

_LONG_WORK = 5 * 10**8

Changes = Mapping[str, Change]


@dataclass(frozen=True)
class WeightEvidence:
    """The results of the weight checks. `totals` is None if nothing could be compared; `details` has JSON keys."""

    findings: list[Finding]
    totals: WeightTotals | None = None
    tables: list[Table] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)


def read_base(base: Path) -> tuple[dict[str, TensorInfo], list[Finding]]:
    """The base's tensors, or the reason why they cannot be read. A damaged base is `unverified`, not a failure."""
    try:
        if is_only_adapter(base):
            return {}, [BASE_MATCHES.unverified("The base is itself an adapter, not a full model.", file=str(base))]
        return read_headers(base, adapter=False), []
    except RuleViolation as violation:
        return {}, [
            replace(finding, status="unverified", message=f"The base cannot be read. {finding.message}")
            for finding in violation.findings
        ]


def finite_finding(changes: Changes) -> Finding:
    broken = {name: fresh for name, change in changes.items() if (fresh := change.nonfinite - change.inherited)}
    if broken:
        where = f"{pluralize(len(broken), 'tensor')}: {join_words(broken, 'and', 2)}"
        number = sum(broken.values())
        return FINITE.fail(f"NaN or infinity in {pluralize(number, 'weight')} of {where}.", expected=0, observed=number)
    if inherited := [name for name, change in changes.items() if change.inherited]:
        message = f"The base already holds NaN or infinity in {join_words(inherited, 'and', 2)}."
        return FINITE.warn(message, fix="Check that the base is meant to hold them.")
    return FINITE.ok("Every weight is finite.")


def evidence_of(findings: list[Finding], changes: Changes, title: str, **details: Any) -> WeightEvidence:
    """Add totals, overall and by component, to the findings."""
    parts: dict[str, dict[str, Change]] = {part: {} for part in COMPONENTS}
    for name, change in changes.items():
        parts[component_of(name)][name] = change
    by_part = {part: totals_of(found) for part, found in parts.items() if found}
    rows = [
        (
            part,
            f"{t.changed_tensors:,} of {t.tensors:,}",
            share(t.changed_elements, t.elements),
            f"{t.max_abs:.3g}",
            f"{t.l2:.3g}",
        )
        for part, t in by_part.items()
    ]
    return WeightEvidence(
        [READABLE.ok("The weight files are complete."), *findings],
        totals_of(changes),
        [Table(title, ("component", "tensors", "elements", "max", "L2"), rows)],
        {
            "components": {part: vars(totals) for part, totals in by_part.items()},
            "tensors": {name: _tensor_json(change) for name, change in changes.items()},
            **details,
        },
    )


def totals_of(changes: Changes) -> WeightTotals:
    summed = total(changes.values())
    changed = sum(change.changed > 0 for change in changes.values())
    return WeightTotals(
        len(changes), summed.elements, changed, summed.changed, summed.max_abs, summed.l2, summed.nonfinite
    )


def share(part: int, whole: int) -> str:
    """Format a percentage, without ever rounding it to 0% or 100%."""
    if part in (0, whole):
        return "100%" if part else "0%"
    return f"{min(100 * part / whole, 99.9):.3g}%"


def by_component(tensors: list[TensorInfo]) -> str:
    """Count tensors by component, as in '333 vision, 15 mtp'."""
    parts = [component_of(tensor.name) for tensor in tensors]
    return ", ".join(f"{parts.count(part):,} {part}" for part in COMPONENTS if part in parts)


@contextmanager
def progress_bar(label: str, wanted: bool) -> Iterator[Progress | None]:
    """Show a progress bar on standard error, only on a terminal and only for large models."""
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress as Bar

    bar = Bar(console=Console(stderr=True), transient=True, refresh_per_second=4)
    task = bar.add_task(label)

    def advance(done: int, elements: int) -> None:
        if elements >= _LONG_WORK:
            bar.update(task, completed=done, total=elements)
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def _tensor_json(change: Change) -> dict[str, Any]:
    return {
        "elements": change.elements,
        "changed_elements": change.changed,
        "max_abs": change.max_abs,
        "l2": change.l2,
        "nonfinite": change.nonfinite,
    }
