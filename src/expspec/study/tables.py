"""The tables that `expspec compare` prints."""

from collections.abc import Iterator, Sequence
from typing import Any

from expspec.core.findings import Table
from expspec.core.jsonio import canonical
from expspec.features.evaluation.summaries import averaged, by_category, estimate
from expspec.study.arms import Arm
from expspec.study.confounds import consequences, format_value
from expspec.study.ranking import Ranking


def comparison_tables(arms: Sequence[Arm], ranking: Ranking | None, note: str) -> Iterator[Table]:
    if not arms:
        return
    fields = dict.fromkeys(field for arm in arms for field in arm.values)
    fields = dict.fromkeys(f for f in fields if len({canonical(arm.values.get(f)) for arm in arms}) > 1)
    columns = {field: [format_value(arm.values.get(field)) for arm in arms] for field in list(fields)[:3]}
    columns |= dict(consequences([arm.candidates[0].side for arm in arms]))
    rows: list[tuple[Any, ...]] = [
        (arm.name, *(values[index] for values in columns.values())) for index, arm in enumerate(arms)
    ]
    yield Table("Arms", ("arm", *columns), rows)
    scored = {arm.name: [averaged(passes) for passes in arm.runs.values()] for arm in arms if arm.runs}
    if not scored:
        return
    candidate = next(candidate for arm in arms for candidate in arm.candidates if candidate.passes)
    lower = "lower is better" if (candidate.setup or {}).get("eval.lower_is_better") else ""
    title = "; ".join(filter(None, [f"Held-out {candidate.scorer}", lower, note]))
    rows = [(arm.name, estimate(averaged(scored[arm.name])).text(), _by_seed(arm)) for arm in arms if arm.runs]
    yield Table(title, ("arm", "mean [95%, over items]", "each seed"), rows)
    parts = {name: by_category(averaged(runs)) for name, runs in scored.items()}
    if categories := sorted({category for own in parts.values() for category in own}):
        rows = [(c, *(own[c].text() if c in own else None for own in parts.values())) for c in categories]
        yield Table("By category", ("category", *parts), rows)
    if ranking:
        noise = "unknown" if ranking.noise is None else f"{ranking.noise:.3f}"
        rows = [
            (
                p.ahead,
                p.behind,
                p.difference.text(True),
                p.difference.items,
                noise,
                "resolved" if p.resolved else "unresolved",
            )
            for p in sorted(ranking.pairs, key=lambda pair: -(pair.difference.mean or 0))
        ]
        yield Table(
            "Paired differences", ("ahead", "behind", "by [95%, simultaneous]", "items", "replicate sd", ""), rows
        )


def _by_seed(arm: Arm) -> str:
    """Format an arm's means by seed. `0.41  0.38/0.44` is two seeds, the second scored twice."""
    means = ([estimate(items).mean for items in passes] for passes in arm.runs.values())
    return "  ".join("/".join("-" if mean is None else f"{mean:.3f}" for mean in own) for own in means)
