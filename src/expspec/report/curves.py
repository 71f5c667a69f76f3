"""Choosing the training curves of a report, and marking the health warnings on them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from expspec.core.findings import Finding
from expspec.record.series import Series
from expspec.report import charts
from expspec.report.health import label_of


@dataclass(frozen=True)
class Metric:
    title: str
    is_share: bool = False
    may_spike: bool = False
    only_if_marked: bool = False


# By the field of `SeriesStep`, in the order of the page. The rewards come before them.
_METRICS = {
    "length": Metric("Completion length, in tokens"),
    "truncated": Metric("Truncated completions", is_share=True),
    "flat_groups": Metric("Groups with equal rewards", is_share=True),
    "entropy": Metric("Entropy"),
    "kl": Metric("KL to the reference", may_spike=True),
    "sequence_kl": Metric("KL to the reference, per completion", may_spike=True),
    "copied_groups": Metric("Groups of identical completions", is_share=True, only_if_marked=True),
    "same_answer": Metric("Share of the most common completion", is_share=True, only_if_marked=True),
    "logprob_gap": Metric("Log-probability gap to the sampler", may_spike=True, only_if_marked=True),
    "importance_ratio": Metric("Importance weight", only_if_marked=True),
    "loss": Metric("Loss", may_spike=True),
    "margin": Metric("Reward margin"),
    "accuracy": Metric("Token accuracy", is_share=True),
    "grad_norm": Metric("Gradient norm", may_spike=True),
    "learning_rate": Metric("Learning rate"),
}
_FIRST_WITHOUT_REWARDS = ("loss", "margin", "accuracy")
# The curves that show each rule's evidence. A warning is marked on the first that the run has, or else on the first.
_MARKED_ON = {
    "entropy-holds": ("entropy",),
    "entropy-bounded": ("entropy",),
    "kl-bounded": ("kl", "sequence_kl"),
    "completions-finish": ("truncated", "length"),
    "completions-differ": ("copied_groups",),
    "answers-depend-on-prompt": ("same_answer",),
    "groups-have-signal": ("flat_groups",),
    "updates-continue": ("grad_norm",),
    "sampler-keeps-up": ("logprob_gap",),
    "importance-weights-near-one": ("importance_ratio",),
    "loss-stable": ("loss",),
    "loss-below-chance": ("loss",),
    "loss-above-zero": ("loss",),
    "held-out-loss-stable": ("loss",),
    "margins-grow": ("margin", "loss"),
    "gradients-finite": ("grad_norm",),
    "learning-rate-continues": ("learning_rate",),
}
_VERDICTS = {"warn": "warning", "fail": "failed", "accepted": "accepted"}

Curve = tuple[Metric, list[charts.Point]]


def training_charts(
    series: Series, warnings: Sequence[Finding] = (), resumes: Sequence[int] = ()
) -> list[charts.Chart]:
    """A chart for each metric that the run logged, the most informative first. All have the same steps."""
    curves = dict(_curves(series))
    if not curves:
        return []
    numbers = [entry.step for entries in (series.steps, series.held_out) for entry in (*entries[:1], *entries[-1:])]
    marked: dict[str, list[Finding]] = {}
    for warning in filter(lambda finding: finding.steps, warnings):
        marked.setdefault(_curve_for(warning, curves), []).append(warning)
    drawn: list[charts.Chart] = []
    for key, (metric, points) in curves.items():
        if metric.only_if_marked and key not in marked:
            continue
        held_out = series.held_out if key == "loss" else ()
        options = {"is_share": metric.is_share, "may_spike": metric.may_spike}
        chart = charts.curve(metric.title, points, (min(numbers), max(numbers)), held_out=held_out, **options)
        chart.dead = drawn[0].dead if drawn else charts.dead_spans(series.steps, chart.x)
        chart.resumes = [chart.x(step + 0.5) for step in resumes]
        chart.marks = [_mark(warning, chart, series.numbered) for warning in marked.get(key, ())]
        if key.startswith("reward") and not any(math.isinf(value) for _, value in points):
            chart.gap_label = "no score"
        drawn.append(chart)
    return drawn


def _curves(series: Series) -> Iterator[tuple[str, Curve]]:
    def logged(key: str) -> list[charts.Point]:
        return [(step.step, value) for step in series.steps if (value := getattr(step, key)) is not None]

    total = logged("reward")
    rewards = {
        name: [(step.step, step.rewards[name].mean) for step in series.steps if name in step.rewards]
        for name in series.reward_names
    }
    if total and not (len(rewards) == 1 and _same_values(total, *rewards.values())):
        yield "reward", (Metric("Total reward" if rewards else "Reward"), total)
    for name, points in rewards.items():
        yield f"rewards/{name}", (Metric(f"Reward: {name}"), points)
    for key in dict.fromkeys([*(() if series.has_rewards else _FIRST_WITHOUT_REWARDS), *_METRICS]):
        if (points := logged(key)) or (key == "loss" and series.held_out):
            yield key, (_METRICS[key], points)


def _same_values(first: Sequence[charts.Point], second: Sequence[charts.Point]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-7) for (_, a), (_, b) in pairs)


def _curve_for(warning: Finding, curves: Mapping[str, Curve]) -> str:
    wanted = (f"rewards/{warning.reward}",) if warning.reward else _MARKED_ON.get(warning.rule, ())
    return next((key for key in wanted if key in curves), next(iter(curves)))


def _mark(warning: Finding, chart: charts.Chart, numbered: bool) -> charts.Mark:
    assert warning.steps is not None
    first, last = warning.steps
    one, several = ("step", "steps") if numbered else ("logged step", "logged steps")
    where = f"{one} {first:,}" if first == last else f"{several} {first:,}-{last:,}"
    label = f"{_VERDICTS[label_of(warning)]}: {warning.rule}, {where}"
    start = min(chart.x(first - 0.5), chart.right - 1)
    return charts.Mark(start, max(chart.x(last + 0.5), start + 1), label_of(warning), label, warning.message)
