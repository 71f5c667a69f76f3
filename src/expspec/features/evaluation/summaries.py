"""Summarizing held-out scores: overall, by category, by reward, as pass@k, and as a gain over step 0."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from expspec.core.findings import Table
from expspec.core.jsonio import canonical
from expspec.core.text import pluralize
from expspec.features.evaluation.intervals import Estimate, mean_of, paired
from expspec.features.evaluation.pass_at import passing, repeats_as_samples
from expspec.features.evaluation.scores import Evaluation, Item, read_evaluations
from expspec.record.reader import read_record
from expspec.spec.evaluation import set_field

NO_CATEGORY = "(none)"


@dataclass(frozen=True)
class Measure:
    """A figure beside the main score, such as one reward or pass@k, and its gain over step 0."""

    pooled: Estimate
    gain: Estimate | None


@dataclass(frozen=True)
class Summary:
    """The scores of one step under one setup. `repeats` has the mean of each pass; an item's score is their mean.

    `gain` is paired with step 0, and is above 0 for an improvement even where lower is better. `extra` has the mean
    of each further measure, such as an environment's partial credit. `scores.Role` describes the last three fields.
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
    dataset: str | None
    rewards: Mapping[str, Measure]
    pass_at: Mapping[str, Measure]
    exported: bool
    selected: bool
    training_reward: bool

    @property
    def improved(self) -> bool:
        """Whether the gain's whole interval lies above 0, in a score other than the one that the run trained on."""
        return self.gain is not None and self.gain.sign > 0 and not self.training_reward

    @property
    def field(self) -> str:
        return set_field(self.dataset)

    @property
    def on_dataset(self) -> str:
        """The words that name a held-out set other than the main one."""
        return f" on {self.dataset}" if self.dataset else ""

    @property
    def title(self) -> str:
        name = self.scorer
        if self.training_reward:
            name = "training reward" if name == "reward" else f"{name} (the training reward)"
        return f"Held-out {name}{self.on_dataset}"

    @property
    def caveats(self) -> list[str]:
        """What a reader must know before taking the score as evidence of a better model."""
        rewarded = "This is the reward that the run trained on: it also rises where the model learns to exploit it."
        chose = "This score chose the exported step, so it is optimistic."
        return [text for text, holds in ((rewarded, self.training_reward), (chose, self.selected)) if holds]

    def to_json(self, *, items: bool = False) -> dict[str, Any]:
        content = asdict(replace(self, items=self.items if items else (), passes=()))
        hidden = ("passes",) if items else ("passes", "items")
        return {key: value for key, value in content.items() if key not in hidden} | {"improved": self.improved}


def held_out(run_dir: Path) -> list[list[Summary]]:
    """A run's results: a series for each set and setup, the job's main one first, with a summary for each step."""
    record = read_record(run_dir)
    return summarise(read_evaluations(record)[0]) if record else []


def finals(every_series: Sequence[Sequence[Summary]]) -> list[Summary]:
    """The scores of the exported weights, which need not be those of the last step."""
    return [summary for series in every_series for summary in series if summary.exported]


def summarise(evaluations: Sequence[Evaluation]) -> list[list[Summary]]:
    setups: dict[str, dict[int, list[Evaluation]]] = {}
    for evaluation in sorted(evaluations, key=lambda own: (own.dataset is not None, own.source != "job")):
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
    """Tables for one series: its scores by step and, at the first and the final step, by category, k and reward."""
    final = next((summary for summary in series if summary.exported), series[-1])
    notes = [f"{name} {final.setup[key]}" for name in ("judge", "hardware") if (key := f"eval.{name}") in final.setup]
    title = ", ".join([final.title, *notes, *(["lower is better"] if final.lower_is_better else [])])
    yield _by_step(title, series, final)
    ends = [series[0], final] if series[0] is not final else [final]
    steps = [f"step {end.step}" for end in ends]
    if final.categories:
        parts = [
            (name, *(end.categories[name].text() if name in end.categories else None for end in ends), part.items)
            for name, part in final.categories.items()
        ]
        yield Table(f"{title}, by category", ("category", *steps, "scored"), parts)
    columns = (*steps, "gain [95%]", "scored")
    if final.pass_at:
        yield Table(f"{final.title}, pass@k", ("k", *columns), _measure_rows([end.pass_at for end in ends]))
    if len(final.rewards) > (final.scorer == "reward"):  # a single reward is the score itself
        rows = _measure_rows([end.rewards for end in ends])
        yield Table(f"Each reward on held-out prompts{final.on_dataset}, unweighted", ("reward", *columns), rows)


def _by_step(title: str, series: Sequence[Summary], final: Summary) -> Table:
    extras = list(dict.fromkeys(name for summary in series for name in summary.extra))
    mark = "exported; chosen by this score, so optimistic" if final.selected else "exported"
    is_marked = final.selected or final is not series[-1]
    rows = [
        (
            summary.step,
            summary.pooled.text()
            + (f" over {pluralize(n, 'pass', 'passes')}" if (n := len(summary.repeats)) > 1 else ""),
            summary.gain and summary.gain.text(signed=True),
            summary.pooled.items,
            summary.pooled.left_out,
            *(f"{summary.extra[name]:.3f}" if name in summary.extra else None for name in extras),
            *([mark if summary is final else ""] if is_marked else []),
        )
        for summary in series
    ]
    return Table(title, ("step", "mean [95%]", "gain [95%]", "scored", "left out", *extras, *[""] * is_marked), rows)


def _measure_rows(ends: Sequence[Mapping[str, Measure]]) -> list[tuple[Any, ...]]:
    return [
        (
            name,
            *(end[name].pooled.text() if name in end else None for end in ends),
            measure.gain and measure.gain.text(signed=True),
            measure.pooled.items,
        )
        for name, measure in ends[-1].items()
    ]


def _summary(passes: Sequence[Evaluation], start: Sequence[Evaluation] | None) -> Summary:
    first, items = passes[0], _scores(passes)
    extras: dict[str, list[float]] = {}
    for name, value in (pair for evaluation in passes for item in evaluation.items for pair in item.extra.items()):
        extras.setdefault(name, []).append(value)

    def measure(scores: Callable[[Sequence[Evaluation]], list[Item]], lower_is_better: bool = False) -> Measure:
        own = scores(passes)
        return Measure(estimate(own), _gain(own, scores(start), lower_is_better) if start and first.step else None)

    main = measure(_scores, first.lower_is_better)
    rewards = dict.fromkeys(name for evaluation in passes for item in evaluation.items for name in item.rewards)
    return Summary(
        step=first.step,
        scorer=first.scorer,
        lower_is_better=first.lower_is_better,
        setup=first.setup,
        devices=sorted({evaluation.device for evaluation in passes if evaluation.device}),
        pooled=main.pooled,
        categories=by_category(items),
        gain=main.gain,
        extra={name: fmean(values) for name, values in extras.items()},
        repeats=[mean for evaluation in passes if (mean := estimate(evaluation.items).mean) is not None],
        items=items,
        passes=[evaluation.items for evaluation in passes],
        dataset=first.dataset,
        rewards={name: measure(partial(_reward_scores, name)) for name in rewards},
        pass_at={str(k): measure(partial(_pass_rates, k)) for k in first.setup.get("eval.pass_at", ())},
        **vars(first.role),
    )


def _scores(passes: Sequence[Evaluation]) -> list[Item]:
    return averaged([evaluation.items for evaluation in passes])


def _reward_scores(name: str, passes: Sequence[Evaluation]) -> list[Item]:
    return averaged([[replace(item, score=item.rewards.get(name)) for item in own.items] for own in passes])


def _pass_rates(k: int, passes: Sequence[Evaluation]) -> list[Item]:
    """Each item's pass@k. expspec's own passes share a seed, so their answers are not pooled as further samples."""
    first, items = passes[0], [evaluation.items for evaluation in passes]
    if first.source == "outside":
        items = [repeats_as_samples(items)]
    return averaged([passing(own, k, first.setup.get("eval.pass_score", 1.0), first.lower_is_better) for own in items])


def _gain(items: Sequence[Item], start: Sequence[Item], lower_is_better: bool) -> Estimate:
    base = {item.id: item.score for item in start if item.score is not None}
    both = [(item, item.score) for item in items if item.score is not None and item.id in base]
    after, before = [score for _, score in both], [base[item.id] for item, _ in both]
    if lower_is_better:
        after, before = before, after
    return paired(after, before, [group_of(item) for item, _ in both], len(items) - len(both))
