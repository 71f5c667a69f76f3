"""Checking a run's held-out scores: that they exist, that they change, and that they meet `expect`."""

import math
from collections.abc import Iterator, Sequence

from expspec.core.findings import Finding, Status
from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.features.evaluation.scores import read_evaluations
from expspec.features.evaluation.selection_checks import check_selection
from expspec.features.evaluation.settings import EVALUATED, OUTSIDE, Scoring, scored_in_job
from expspec.features.evaluation.summaries import Summary, finals, summarise, tables_of
from expspec.record.events import Begin, Export
from expspec.spec.expect import Expect
from expspec.verify.context import Result, RunContext, check

SCORE_MET = Rule(
    "score-as-expected",
    reason="An updated model is not always a better one. `expect` can require a held-out score, or a gain over the "
    "starting model.",
    fix="Train differently, or do not claim the result.",
)
SCORE_MOVES = Rule(
    "score-moves",
    reason="A held-out score that is the same at every evaluation means that the weights did not change, or that the "
    "scorer is insensitive to the change.",
    fix="Check the update counts, then the answers in the run's evaluations folder.",
)
SCORES_COVER = Rule(
    "scores-cover-held-out",
    reason="A mean over only some of the held-out rows, or one that includes a row of totals, is not the held-out "
    "score.",
    fix="Give one row for each held-out row, named by `eval.id` or by its number. Leave a missing score empty.",
)
JUDGED = Rule(
    "items-judged",
    reason="An item without a score is left out, not counted as 0. The mean is then over the other items, which may "
    "be easier.",
    fix="Score those items again, or report the count beside the score.",
)


@check(order=20)
def ends_where_scores_say(context: RunContext) -> Iterator[Result]:
    yield from check_selection(context)


@check(order=59)
def held_out_results(context: RunContext) -> Iterator[Result]:
    evaluations, stale = read_evaluations(context.record)
    every_series = summarise(evaluations)
    yield from stale
    if every_series:
        yield {"evaluations": [summary.to_json() for series in every_series for summary in series]}
    for series in every_series:
        yield from tables_of(series)
        yield from series_findings(series)
    yield from _check_interval(context, every_series)
    if context.record.finished:
        scoring = Scoring.of(context.contract)
        own = [final for final in finals(every_series) if scoring.accepts(final.setup)]
        if scoring.kind == OUTSIDE and (source := context.spec.data.eval) and source.rows and not source.is_shaped:
            own = [final for final in own if len(final.items) == source.rows]
        for final in own:
            yield from check_thresholds(context.spec.expect, final)
        if not own:
            yield from check_thresholds(context.spec.expect, None)


def series_findings(series: Sequence[Summary]) -> Iterator[Finding]:
    last = series[-1]
    if worst := max(series, key=lambda s: (s.pooled.left_out, s.step), default=None):
        empty, total = worst.pooled.left_out, len(worst.items)
        if empty:
            where = f"{last.on_dataset} at step {worst.step}"
            message = f"{empty:,} of {pluralize(total, 'item')} got no `{last.scorer}` score{where}."
            yield JUDGED.warn(message, field="eval.scorer", expected=total, observed=total - empty)
    means = [summary.pooled.mean for summary in series if summary.pooled.mean is not None]
    name = f"Held-out `{last.scorer}`{last.on_dataset}"
    if len(means) > 1 and all(math.isclose(mean, means[0], rel_tol=1e-9) for mean in means):
        message = f"{name} was {means[0]:.4g} at all {len(means)} evaluations."
        yield SCORE_MOVES.warn(message, field=last.field, observed=means[0])
    elif len(means) > 1:
        what = ", the training reward," if last.training_reward else ""
        yield SCORE_MOVES.ok(f"{name}{what} went from {means[0]:.4g} to {means[-1]:.4g}.")


def check_thresholds(expect: Expect, final: Summary | None) -> Iterator[Finding]:
    """Check the final scores against the thresholds in `expect`."""
    score, gain = final and final.pooled, final and final.gain
    of_what = " in the training reward" if final and final.training_reward else ""
    optimistic = " It chose the exported step, so it is optimistic." if final and final.selected else ""
    for name, bound, value in (
        ("min_score", expect.min_score, score),
        ("max_score", expect.max_score, score),
        ("min_gain", expect.min_gain, gain),
    ):
        if bound is None:
            continue
        field, noun = f"expect.{name}", name[4:]
        if not value or value.mean is None:
            yield _no_scores(field, needs_base=noun == "gain")
            continue
        side, margin = ("least", value.mean - bound) if name.startswith("min") else ("most", bound - value.mean)
        message = f"The held-out {noun}{of_what} is {value.text(noun == 'gain')}, "
        message += f"and the spec requires at {side} {bound:g}.{optimistic}"
        status: Status = "pass" if margin >= -1e-12 else "fail"
        if status == "pass" and final and final.scorer == OUTSIDE and _depends_on_unscored(final, name, bound):
            message += f" That would not be met if the {pluralize(value.left_out, 'item')} without a score did badly."
            yield SCORE_MET.unverified(message, fix="Score those items too.", field=field, expected=bound)
            continue
        yield SCORE_MET.finding(status, message, field=field, expected=bound, observed=value.mean)
    if expect.gain_resolved and (not gain or gain.mean is None):
        yield _no_scores("expect.gain_resolved", needs_base=True)
    elif expect.gain_resolved and gain:
        relation = "lies above 0" if gain.sign > 0 else "does not lie above 0"
        message = f"The held-out gain{of_what} is {gain.text(signed=True)}, an interval that {relation}.{optimistic}"
        report = SCORE_MET.ok if gain.sign > 0 else SCORE_MET.fail
        yield report(message, field="expect.gain_resolved", expected=True, observed=gain.sign > 0)


def _depends_on_unscored(final: Summary, name: str, bound: float) -> bool:
    """Whether a threshold would be missed if each unscored item got the worst score seen, or else 0 or 1."""
    value = final.gain if name == "min_gain" else final.pooled
    if value is None or value.mean is None or not value.left_out:
        return False
    scores = [item.score for item in final.items if item.score is not None]
    worst = {"min_score": min(0, *scores), "max_score": max(1, *scores), "min_gain": min(0, value.mean)}[name]
    mean = (value.mean * value.items + worst * value.left_out) / (value.items + value.left_out)
    return mean > bound if name == "max_score" else mean < bound


def _no_scores(field: str, needs_base: bool) -> Finding:
    steps = "step 0 and the exported step" if needs_base else "the exported step"
    message = f"`{field}` needs scores for {steps} from the spec's scorer and judge, and the run lacks them."
    return SCORE_MET.unverified(message, fix="Add them with `expspec eval`.", field=field)


def _check_interval(context: RunContext, every_series: Sequence[Sequence[Summary]]) -> Iterator[Finding]:
    """Check that each launch evaluated at its own interval. A gap only warns if the spec has no `eval` section."""
    scoring, export = Scoring.of(context.launched.contract), context.record.last(Export)
    if export is None or context.begin is None or not scored_in_job(scoring, context.record):
        return
    ends = {0, export.step}
    due: set[int] = set()
    for segment in context.record.segments:
        every = begin.interval("eval.every") if (begin := segment.last(Begin)) else None
        steps = {step.step for step in segment.steps}
        due = due - steps | {step for step in steps if every and step % every == 0}
    last = context.steps[-1].step if context.steps else export.step
    due = {step for step in due if step <= last} | ends | {last}
    for own in scoring.every_set:
        taken = {summary.step for series in every_series if own.accepts(series[0].setup) for summary in series}
        where = f" on {own.dataset}" if own.dataset else ""
        if missing := sorted(due - taken):
            report = (
                EVALUATED.unverified if ends.intersection(missing) and context.launched.spec.eval else EVALUATED.warn
            )
            yield report(
                f"The run has no held-out scores{where} for step {join_words(missing, 'and')}.", field=own.field
            )
        else:
            yield EVALUATED.ok(f"All {len(due)} held-out evaluations{where} were made.", field=own.field)
