"""Mixtures, and the drawing of tasks."""

from collections import Counter
from collections.abc import Iterator

from expspec.core.errors import Refusal
from expspec.core.findings import Finding, Table
from expspec.core.rules import Rule
from expspec.core.text import closest, count, listed, shown
from expspec.plan.draft import Draft, check
from expspec.plan.mixture import epoch_counts, kept_count, kept_rows
from expspec.plan.rules.settings import SETTINGS_AGREE
from expspec.plan.sampling import CATEGORIES_MATCH, category_problems, label
from expspec.plan.steps import source_rows, training_fields
from expspec.sources.data import rows_of
from expspec.spec.sampling import Sampling

WEIGHTS_APPLY = Rule(
    "mixture-weights-apply",
    reason="Weights set the parts' shares against each other, and are reached by repeating rows.",
    fix="Give every part of `data.train` a `weight`, or none.",
)

MANY_REPEATS, MOST_REPEATS = 10, 1000
FIELD = "data.sampling"


@check
def mixture_weights_apply(draft: Draft) -> Iterator[Finding | Table]:
    parts, fields = draft.spec.data.train, training_fields(draft.spec)
    weighted = [f"{field}.weight" for field, part in zip(fields, parts, strict=True) if part.weight is not None]
    if weighted and len(parts) == 1:
        fix = "Remove it. To train on some of the rows, use `fraction`."
        yield WEIGHTS_APPLY.fail(
            "A lone source has all of every epoch, whatever its weight.", fix=fix, field=weighted[0]
        )
    elif 0 < len(weighted) < len(parts):
        lacking = next(field for field in fields if f"{field}.weight" not in weighted)
        yield WEIGHTS_APPLY.fail("Another part has a weight, and this one has none.", field=lacking)
    elif weighted and draft.spec.data.sampling:
        fix = "Remove the weights, and give the shares in `data.sampling.prior`."
        yield WEIGHTS_APPLY.fail("`data.sampling` decides which rows are drawn.", fix=fix, field=weighted[0])
    elif (len(parts) > 1 or parts[0].fraction < 1) and (rows := source_rows(draft.spec, draft.inputs)):
        yield from _epoch(draft, rows)


def _epoch(draft: Draft, rows: list[int]) -> Iterator[Finding | Table]:
    parts, table = draft.spec.data.train, []
    counts = epoch_counts(parts, rows)
    for field, part, size, in_epoch in zip(training_fields(draft.spec), parts, rows, counts, strict=True):
        kept, share = kept_count(part, size), in_epoch / (sum(counts) or 1)
        if in_epoch > MANY_REPEATS * kept:
            message = f"To reach its share, each row of this part is repeated {in_epoch / kept:,.0f} times in an epoch."
            fix = "Lower its weight, or cut the larger parts with `fraction`."
            status = WEIGHTS_APPLY.fail if in_epoch > MOST_REPEATS * kept else WEIGHTS_APPLY.warn
            yield status(message, fix=fix, field=f"{field}.weight")
        steps = "" if draft.steps is None else f"{share * draft.steps:.1f}"
        table.append((part.file or part.location, size, kept, in_epoch, f"{share:.1%}", steps))
    if draft.spec.data.sampling is None:
        yield Table("Mixture", ("part", "rows", "kept", "per epoch", "share", "steps"), table)


@check
def sampling_applies(draft: Draft) -> Iterator[Finding]:
    if (settings := draft.spec.data.sampling) is None:
        return
    if draft.spec.grpo is None:
        fix = "For SFT, list the categories as parts of `data.train`, each with a `weight`."
        yield SETTINGS_AGREE.fail("`data.sampling` draws the tasks of GRPO groups.", fix=fix, field=FIELD)
    elif problems := list(_idle_settings(settings)):
        yield from problems
    elif settings.by:
        yield from _categories(draft, settings)
    if draft.spec.trl.get("shuffle_dataset") is False:
        message = "Tasks are drawn at random, so they cannot keep the order of the rows."
        yield SETTINGS_AGREE.fail(message, fix="Remove it, or `data.sampling`.", field="trl.shuffle_dataset")


def _idle_settings(settings: Sampling) -> Iterator[Finding]:
    explores = settings.ucb_exploration != Sampling.model_fields["ucb_exploration"].default
    lacking = {
        "prior": settings.prior and not settings.by and "`by`, the column of the categories",
        "adaptive_replay": settings.adaptive_replay and not settings.replay_probability and "a `replay_probability`",
        "ucb_exploration": explores and not settings.ucb and "`ucb: true`",
    }
    for name, needed in lacking.items():
        if needed:
            yield SETTINGS_AGREE.fail(f"`{name}` does nothing without {needed}.", field=f"{FIELD}.{name}")
    if settings.prior and not any(settings.prior.values()):
        yield CATEGORIES_MATCH.fail("Every category has weight 0.", fix="Raise one.", field=f"{FIELD}.prior")


def _categories(draft: Draft, settings: Sampling) -> Iterator[Finding]:
    if not all(field in draft.inputs.data for field in training_fields(draft.spec)):
        yield CATEGORIES_MATCH.deferred("The data is not here; the job checks its categories.", field=f"{FIELD}.by")
        return
    try:
        categories = Counter(_kept_categories(draft, settings))
    except Refusal as refusal:
        yield from refusal.findings
        return
    message = f"{count(categories.total(), 'task')} fall into {count(len(categories), 'category', 'categories')}."
    yield from list(category_problems(settings, categories)) or [CATEGORIES_MATCH.ok(message, field=f"{FIELD}.by")]


def _kept_categories(draft: Draft, settings: Sampling) -> Iterator[str]:
    for field, part in zip(training_fields(draft.spec), draft.spec.data.train, strict=True):
        facts = draft.inputs.data[field]
        kept = set(kept_rows(part, facts.rows, draft.spec.seed))
        for number, (file, line, row) in enumerate(rows_of(facts.files, part.columns)):
            if name := next((name for name in settings.by if row.get(name) is None), None):
                match = None if name in facts.columns else closest(name, facts.columns)
                fix = f"Did you mean `{match}`?" if match else f"Give every row {listed(settings.by, 'and')}."
                place = {"field": f"{FIELD}.by", "file": shown(file), "line": line}
                raise Refusal(CATEGORIES_MATCH.fail(f"This row has no `{name}`.", fix=fix, **place))
            if number in kept:
                yield str(label(row[settings.by[0]]))
