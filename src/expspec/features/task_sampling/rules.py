"""Validation of `data.sampling`."""

from collections import Counter
from collections.abc import Iterator

from expspec.core.errors import RuleViolation
from expspec.core.findings import Finding
from expspec.core.text import closest, display_path, join_words, pluralize
from expspec.features.task_sampling.sampler import CATEGORIES_MATCH, category_problems
from expspec.plan.context import ValidationContext, check
from expspec.plan.methods import method_of
from expspec.plan.mixture import kept_rows
from expspec.plan.rules.settings import SETTINGS_AGREE
from expspec.sources.datasets import training_fields
from expspec.sources.rows import label
from expspec.spec.sampling import Sampling

FIELD = "data.sampling"


@check
def sampling_applies(context: ValidationContext) -> Iterator[Finding]:
    if (settings := context.spec.data.sampling) is None:
        return
    if not method_of(context.spec).samples_rollouts:
        fix = "For SFT, list the categories as datasets in `data.train`, each with a `weight`."
        yield SETTINGS_AGREE.fail("`data.sampling` draws the tasks of GRPO groups.", fix=fix, field=FIELD)
    elif problems := list(_ineffective_settings(settings)):
        yield from problems
    elif settings.by:
        yield from _categories(context, settings)
    if context.spec.trl.get("shuffle_dataset") is False:
        message = "Tasks are drawn at random, so they cannot keep the order of the rows."
        yield SETTINGS_AGREE.fail(message, fix="Remove it, or `data.sampling`.", field="trl.shuffle_dataset")


def _ineffective_settings(settings: Sampling) -> Iterator[Finding]:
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


def _categories(context: ValidationContext, settings: Sampling) -> Iterator[Finding]:
    if not all(field in context.inputs.data for field in training_fields(context.spec)):
        yield CATEGORIES_MATCH.deferred(
            "The data is not available locally; the job checks its categories.", field=f"{FIELD}.by"
        )
        return
    try:
        categories = Counter(_kept_categories(context, settings))
    except RuleViolation as violation:
        yield from violation.findings
        return
    message = (
        f"{pluralize(categories.total(), 'task')} fall into {pluralize(len(categories), 'category', 'categories')}."
    )
    yield from list(category_problems(settings, categories)) or [CATEGORIES_MATCH.ok(message, field=f"{FIELD}.by")]


def _kept_categories(context: ValidationContext, settings: Sampling) -> Iterator[str]:
    for field, part in zip(training_fields(context.spec), context.spec.data.train, strict=True):
        facts = context.inputs.data[field]
        kept = set(kept_rows(part, facts.rows, context.spec.seed))
        for number, (file, line, row) in enumerate(facts.read()):
            if name := next((name for name in settings.by if row.get(name) is None), None):
                match = None if name in facts.columns else closest(name, facts.columns)
                fix = f"Did you mean `{match}`?" if match else f"Give every row {join_words(settings.by, 'and')}."
                place = {"field": f"{FIELD}.by", "file": display_path(file), "line": line}
                raise RuleViolation(CATEGORIES_MATCH.fail(f"This row has no `{name}`.", fix=fix, **place))
            if number in kept:
                yield str(label(row[settings.by[0]]))
