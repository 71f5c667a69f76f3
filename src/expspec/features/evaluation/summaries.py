"""Summarizing held-out scores: overall, by category, and as a gain over step 0."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from expspec.core.findings import Table
from expspec.core.jsonio import canonical
from expspec.core.text import pluralize
from expspec.features.evaluation.intervals import Estimate, mean_of, paired
from expspec.features.evaluation.scores import Evaluation, Item, read_evaluations
from expspec.record.reader import read_record

NO_CATEGORY = "(none)"


@dataclass(frozen=True)
class Summary:
    """The scores of one step under one setup. `repeats` has the mean of each pass; an item's score is their mean.

    `gain` is paired with step 0, and is above 0 for an improvement even where lower is better. `extra` has the mean
    of each further measure, such as an environment's partial credit.
    """

    step: int
    scorer: str
    lower_is_better: bool
    setup: Mapping[str, Any]
    devices: Sequence[str]
    pooled: Estimate
    categories: Mapping[str, Estimate]
    gain: Estimate | None
    extra: Mapping[str, float]
    repeats: Sequence[float]
    items: Sequence[Item]
    passes: Sequence[Sequence[Item]]

    @property
    def improved(self) -> bool:
        """Whether the gain's whole interval lies above 0."""
        return self.gain is not None and self.gain.sign > 0

    def to_json(self, *, items: bool = False) -> dict[str, Any]:
        content = asdict(replace(self, items=self.items if items else (), passes=()))
        hidden = ("passes",) if items else ("passes", "items")
        return {key: value for key, value in content.items() if key not in hidden} | {"improved": self.improved}


def held_out(run_dir: Path) -> list[list[Summary]]:
    """A run's results: a series for each setup, the job's own first, and in it a summary for each step."""
    record = read_record(run_dir)
    return summarise(read_evaluations(record)[0]) if record else []


def summarise(evaluations: Sequence[Evaluation]) -> list[list[Summary]]:
    setups: dict[str, dict[int, list[Evaluation]]] = {}
    for evaluation in sorted(evaluations, key=lambda evaluation: evaluation.source != "job"):
        setups.setdefault(canonical(evaluation.setup), {}).setdefault(evaluation.step, []).append(evaluation)
    return [[_summary(steps[step], steps.get(0)) for step in sorted(steps)] for steps in setups.values()]


def averaged(passes: Sequence[Sequence[Item]]) -> list[Item]:
    """Each item once, with the mean of the scores that it got."""
    by_id: dict[str, list[Item]] = {}
    for item in (item for items in passes for item in items):
        by_id.setdefault(item.id, []).append(item)
    items = []
    for same in by_id.values():
        scores = [item.score for item in same if item.score is not None]
        items.append(same[0] if len(same) == 1 else replace(same[0], score=fmean(scores) if scores else None))
    return items


def group_of(item: Item) -> Hashable:
    return (item.id,) if item.group is None else item.group


def estimate(items: Sequence[Item]) -> Estimate:
    scored = [(item.score, group_of(item)) for item in items if item.score is not None]
    return mean_of([score for score, _ in scored], [group for _, group in scored], len(items) - len(scored))


def by_category(items: Sequence[Item]) -> dict[str, Estimate]:
    groups: dict[str, list[Item]] = {}
    for item in items if any(item.category is not None for item in items) else ():
        groups.setdefault(item.category or NO_CATEGORY, []).append(item)
    return {name: estimate(groups[name]) for name in sorted(groups)}


def tables_of(series: Sequence[Summary]) -> Iterator[Table]:
    """Tables for one series: its scores by step, and by category at the first and last step."""
    last = series[-1]
    notes = [f"{name} {last.setup[key]}" for name in ("judge", "hardware") if (key := f"eval.{name}") in last.setup]
    title = ", ".join([f"Held-out {last.scorer}", *notes, *(["lower is better"] if last.lower_is_better else [])])
    extras = list(dict.fromkeys(name for summary in series for name in summary.extra))
    rows = [
        (
            summary.step,
            summary.pooled.text()
            + (f" over {pluralize(n, 'pass', 'passes')}" if (n := len(summary.repeats)) > 1 else ""),
            summary.gain and summary.gain.text(signed=True),
            summary.pooled.items,
            summary.pooled.left_out,
            *(f"{summary.extra[name]:.3f}" if name in summary.extra else None for name in extras),
        )
        for summary in series
    ]
    yield Table(title, ("step", "mean [95%]", "gain [95%]", "scored", "left out", *extras), rows)
    ends = [series[0], last] if len(series) > 1 else [last]
    if last.categories:
        parts = [
            (name, *(end.categories[name].text() if name in end.categories else None for end in ends), part.items)
            for name, part in last.categories.items()
        ]
        yield Table(f"{title}, by category", ("category", *(f"step {end.step}" for end in ends), "scored"), parts)


def _summary(passes: Sequence[Evaluation], start: Sequence[Evaluation] | None) -> Summary:
    first, items = passes[0], averaged([evaluation.items for evaluation in passes])
    measures: dict[str, list[float]] = {}
    for name, value in (pair for evaluation in passes for item in evaluation.items for pair in item.extra.items()):
        measures.setdefault(name, []).append(value)
    gain = None
    if start and first.step:
        gain = _gain(items, averaged([evaluation.items for evaluation in start]), first.lower_is_better)
    return Summary(
        step=first.step,
        scorer=first.scorer,
        lower_is_better=first.lower_is_better,
        setup=first.setup,
        devices=sorted({evaluation.device for evaluation in passes if evaluation.device}),
        pooled=estimate(items),
        categories=by_category(items),
        gain=gain,
        extra={name: fmean(values) for name, values in measures.items()},
        repeats=[mean for evaluation in passes if (mean := estimate(evaluation.items).mean) is not None],
        items=items,
        passes=[evaluation.items for evaluation in passes],
    )


def _gain(items: Sequence[Item], start: Sequence[Item], lower_is_better: bool) -> Estimate:
    base = {item.id: item.score for item in start if item.score is not None}
    both = [(item, item.score) for item in items if item.score is not None and item.id in base]
    after, before = [score for _, score in both], [base[item.id] for item, _ in both]
    if lower_is_better:
        after, before = before, after
    return paired(after, before, [group_of(item) for item, _ in both], len(items) - len(both))
