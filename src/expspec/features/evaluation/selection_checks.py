"""Checking that a run stopped, and exported, where its held-out scores say that it should have."""

from collections.abc import Iterator

from expspec.core.findings import Finding
from expspec.core.text import pluralize
from expspec.features.evaluation.selection import BEST_EXPORTED, Selection, main_scores
from expspec.features.evaluation.settings import Scoring
from expspec.plan.expectations import EFFECTIVE, JOB_RUNS
from expspec.record.events import Checkpoint, Export
from expspec.verify.checks.updates import ended_by_callback
from expspec.verify.context import Result, RunContext


def check_selection(context: RunContext) -> Iterator[Result]:
    """Replay early stopping and the choice of the best step, and compare them with the end of the record."""
    scoring, export = Scoring.of(context.launched.contract), context.record.last(Export)
    if not scoring.settings.selects or export is None or context.begin is None:
        return
    selection = Selection.replayed(scoring, context.record)
    done, planned = context.steps[-1].step if context.steps else 0, context.begin.steps
    end = min(selection.stop_step or planned, planned)
    stopped_early, notes = done == end < planned, []
    if stopped_early:
        where = f"at step {done:,} of {planned:,}: {selection.stop_reason}."
        notes.append(f"Early stopping ended it {where}")
        yield JOB_RUNS.ok(
            f"Early stopping ended the run {where}", field="eval.early_stopping", expected=end, observed=done
        )
    elif done == end:
        yield JOB_RUNS.ok(f"The run took all {pluralize(done, 'step')}.", expected=planned, observed=done)
    elif done > end or not ended_by_callback(context, done):
        message = f"The record ends at step {done:,}, and by its held-out scores the run should end at step {end:,}."
        yield JOB_RUNS.fail(message, fix="Launch the run again.", expected=end, observed=done)
    wanted = selection.step_to_keep or done
    if export.step != wanted:
        rule, which = (BEST_EXPORTED, "best") if selection.step_to_keep else (JOB_RUNS, "last")
        message = f"The exported model is that of step {export.step:,}, and the {which} step is {wanted:,}."
        yield rule.fail(message, fix="Launch the run again.", expected=wanted, observed=export.step)
    elif selection.step_to_keep:
        notes.append(_choice(selection))
        yield from _check_best(context, selection, export)
    elif scoring.settings.export == "best":
        message = "No evaluation after an update has a score, so the last step was exported."
        yield BEST_EXPORTED.warn(message, fix="Check the scorer.", field="eval.export")
    ending = {"step": export.step, "last_step": done, "planned_steps": planned, "stopped_early": stopped_early}
    yield {"export": ending | {"note": " ".join(notes)}}


def _choice(selection: Selection) -> str:
    chosen = f"The model is that of step {selection.best_step:,}"
    if selection.compared == 1:
        return f"{chosen}, the only one that was scored after an update."
    return (
        f"{chosen}, the best of {selection.compared:,} by held-out `{selection.scoring.name}`; "
        "having chosen it, that score is optimistic."
    )


def _check_best(context: RunContext, selection: Selection, export: Export) -> Iterator[Finding]:
    if export.step < context.steps[-1].step:
        yield from _check_earlier_export(context, export)
    scores, scoring = main_scores(context.record), selection.scoring
    start, best = scores.get(0), scores[export.step]
    if start is not None and best is not None and (start <= best if scoring.lower_is_better else start >= best):
        message = (
            f"No step scored better than the starting model: held-out `{scoring.name}` was {start:.4g} at step 0, "
            f"and {best:.4g} at step {export.step:,}, which was exported."
        )
        fix = "Evaluate more often, lower the learning rate, or keep the starting model."
        yield BEST_EXPORTED.warn(message, fix=fix, field="eval.export", expected=start, observed=best)
    else:
        yield BEST_EXPORTED.ok(_choice(selection), field="eval.export", expected=export.step, observed=export.step)


def _check_earlier_export(context: RunContext, export: Export) -> Iterator[Finding]:
    """The export must have its checkpoint's weights, and only the updates up to it count."""
    saves = (event for event in reversed(context.record.events(Checkpoint)) if event.step == export.step)
    saved = next((event.files for event in saves), {})
    for name, sha256 in export.files.items():
        if name.endswith(".safetensors") and (name not in saved or saved[name].sha256 not in (None, sha256)):
            message = f"The exported {name} is not the one that was saved at step {export.step:,}."
            yield BEST_EXPORTED.fail(message, field="eval.export")
    effective = sum(step.effective for step in context.steps if step.step <= export.step)
    least = context.spec.expect.min_updates
    if effective < least <= (context.record.updates.effective or 0):
        message = (
            f"The exported model, of step {export.step:,}, had {pluralize(effective, 'effective update')}, "
            f"and the contract asks for {least:,}."
        )
        fix = "Lower `expect.min_updates`, or export the last step."
        yield EFFECTIVE.fail(message, fix=fix, field="expect.min_updates", expected=least, observed=effective)
