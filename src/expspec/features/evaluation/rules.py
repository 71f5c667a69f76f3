"""Rules for held-out data that overlaps the training data, or that its scorer cannot score."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from expspec.core.findings import Finding
from expspec.core.rules import Rule
from expspec.core.text import closest, display_path, join_words, pluralize
from expspec.features.evaluation.heldout import label_of, question_and_answer
from expspec.features.evaluation.overlap import find_overlap
from expspec.features.evaluation.settings import MATCHERS, OUTSIDE, SCORABLE, Scoring, has_environment
from expspec.features.evaluation.settings_rules import selection_problems, settings_problems
from expspec.plan.context import ValidationContext, check
from expspec.plan.methods import method_of
from expspec.plan.rules.rewards import FROM_TRAINER
from expspec.sources.data import DataFacts, Place
from expspec.sources.datasets import training_fields
from expspec.sources.row_store import Located
from expspec.sources.rows import Row
from expspec.spec import trl_keys
from expspec.spec.evaluation import MAIN_SET, Eval

DISJOINT = Rule(
    "held-out-disjoint",
    reason="A score on rows that the model trained on measures memorization. Rows are compared ignoring letter case "
    "and whitespace, with their images, and by `eval.group`.",
    fix="Remove those rows from one side, or accept a few with `eval.allow_overlap`.",
)


@check
def held_out_disjoint(context: ValidationContext) -> Iterator[Finding]:
    for field in context.spec.data.held_out_fields():
        yield from _disjoint(context, field)


def _disjoint(context: ValidationContext, held_out: str) -> Iterator[Finding]:
    settings, fields = context.spec.eval or Eval(), training_fields(context.spec)
    if any(field not in context.inputs.data for field in (held_out, *fields)):
        yield DISJOINT.deferred("The data is not available. The job checks for overlap when it starts.", field=held_out)
        return
    without_column = [f for f in fields if settings.group and not context.inputs.data[f].columns[settings.group]]
    if without_column and held_out == MAIN_SET:
        message = (
            f"`{without_column[0]}` has no column `{settings.group}`, so its groups cannot be compared with the "
            "held-out ones."
        )
        report = DISJOINT.fail if len(without_column) == len(fields) else DISJOINT.warn
        yield report(message, fix="Add the column, or rename one with `columns`.", field="eval.group")
    labels = [name for name in (settings.id, settings.category) if name] if has_environment(context.contract) else None
    training = (row for field in fields for row in _rows(context, field))
    overlap = find_overlap(_rows(context, held_out), training, settings.group, labels)
    leaking = overlap.by_content | overlap.by_group
    report = DISJOINT.fail if len(leaking) > settings.allow_overlap else DISJOINT.warn
    rows = pluralize(context.inputs.data[held_out].rows, "held-out row")
    rows += "" if held_out == MAIN_SET else f" of `{held_out}`"
    for field, leaks, what in (
        (held_out, overlap.by_content, "also in the training data"),
        ("eval.group", overlap.by_group, f"from a `{settings.group}` that training has too"),
    ):
        if leaks:
            here, (file, line) = min(leaks.items())
            names = f": {join_words(sorted(overlap.groups), 'and', most=5)}" if field == "eval.group" else ""
            message = f"{len(leaks):,} of {rows} {'is' if len(leaks) == 1 else 'are'} {what}{names}."
            message += f" This row duplicates {display_path(file)}:{line}."
            yield report(message, expected=0, observed=len(leaks), **_at(field, here))
    if same_question := {here: there for here, there in overlap.by_question.items() if here not in leaking}:
        here, (file, line) = min(same_question.items())
        message = (
            f"For {len(same_question):,} of {rows}, the training data has the same question with other answers. "
            f"This row's question is also at {display_path(file)}:{line}."
        )
        fix = "Split the data by question, so that all answers to a question are in the same split."
        yield DISJOINT.warn(message, fix=fix, expected=0, observed=len(same_question), **_at(held_out, here))
    elif not leaking:
        yield DISJOINT.ok(f"None of the {rows} is in the training data.", field=held_out)


@check
def held_out_scorable(context: ValidationContext) -> Iterator[Finding]:
    """Check that the held-out rows can be scored. Without an `eval` section or a threshold, problems only warn."""
    spec, scoring = context.spec, Scoring.of(context.contract)
    expect = spec.expect
    thresholds = [name for name in ("min_score", "max_score", "min_gain") if getattr(expect, name) is not None]
    thresholds += ["gain_resolved"] if expect.gain_resolved else []
    if spec.eval is None and not spec.data.held_out_fields():
        for name in thresholds[:1]:
            fix = "Add `data.eval` or, for scores from another program, an `eval` section."
            yield SCORABLE.fail(f"`{name}` asks for a score, and nothing is held out.", fix=fix, field=f"expect.{name}")
        return
    if expect.min_score is not None and expect.max_score is not None and expect.min_score > expect.max_score:
        yield SCORABLE.fail("`min_score` is above `max_score`.", fix="Change one.", field="expect.min_score")
    if scoring.kind != OUTSIDE and spec.target.sequence_parallel > 1:
        fix = "Score the finished run with `expspec eval`, once as it is and once with `--step 0`."
        yield SCORABLE.warn(
            "With sequence parallelism (Ulysses) the job does not evaluate.", fix=fix, field="target.sequence_parallel"
        )
    problems = list(settings_problems(context, scoring))
    if not problems and scoring.kind == OUTSIDE and (facts := context.inputs.data.get("data.eval")):
        problems += _columns(context, scoring.settings.model_copy(update={"group": None}), facts)
    elif not problems:
        problems += [problem for own in scoring.every_set for problem in _row_problems(context, own)]
    if spec.eval or thresholds or spec.data.extra_eval:
        yield from problems
    else:
        yield from (
            replace(f, status="warn", message=f"{f.message} The job will not score `data.eval`.") for f in problems
        )


@check
def scores_can_select(context: ValidationContext) -> Iterator[Finding]:
    if context.spec.eval and context.spec.eval.selects:
        yield from selection_problems(context, Scoring.of(context.contract))


def _row_problems(context: ValidationContext, scoring: Scoring) -> Iterator[Finding]:
    """Only the main set must have the columns that `eval` names. The others use those that they have."""
    if facts := context.inputs.data.get(scoring.field):
        yield from () if scoring.dataset else _columns(context, scoring.settings, facts)
        yield from _signatures(context, scoring, facts)
        yield from filter(None, [_first_bad_row(context, scoring)])


def _columns(context: ValidationContext, settings: Eval, facts: DataFacts) -> Iterator[Finding]:
    for name in ("id", "category", "group"):
        if (column := getattr(settings, name)) and facts.rows and not facts.columns[column]:
            match = closest(column, facts.columns)
            fix = f"Did you mean `{match}`?" if match else f"It has {join_words(facts.columns, 'and')}."
            yield SCORABLE.fail(f"`data.eval` has no column `{column}`.", fix=fix, field=f"eval.{name}")


def _signatures(context: ValidationContext, scoring: Scoring, facts: DataFacts) -> Iterator[Finding]:
    spec, scorer = context.spec, scoring.settings.scorer
    functions: dict[str, Any] = {"eval.scorer": scorer} if scoring.kind == "function" else {}
    if scoring.kind == "reward" or scoring.settings.rewards:
        method = method_of(spec)
        functions |= {f"{method.name}.rewards.{index}": reward for index, reward in enumerate(method.rewards)}
    given = (set(facts.columns) - {"prompt", "completion", "messages"}) | FROM_TRAINER | {"reference"}
    given |= {"environments"} if has_environment(context.contract) else set()
    for field, function in functions.items():
        found = context.inputs.functions.get(field)
        signature, name = found and found.signature, function.builtin or function.symbol
        wanted = trl_keys.table()["rewards"].get(function.builtin, {}).get("columns", ())
        if signature and signature.takes_any_keyword:
            wanted = signature.required
        elif signature and field == "eval.scorer" and not set(signature.required) <= set(function.args):
            if scoring.dataset:  # reported for the main set
                continue
            fix = "Write it as `def score(completions, **kwargs)`."
            yield SCORABLE.fail(f"`{name}` takes no `**kwargs`.", fix=fix, field=f"{field}.function")
        if lacking := [column for column in wanted if column not in given and column not in function.args]:
            has = f"`{scoring.field}` has {join_words(facts.columns, 'and')}"
            message = f"`{name}` needs {join_words(lacking, 'and')}, and {has}."
            yield SCORABLE.fail(message, fix="Rename a column with `columns`.", field=scoring.field)


def _first_bad_row(context: ValidationContext, scoring: Scoring) -> Finding | None:
    names: dict[str | None, int] = {}
    first: tuple[Any, ...] | None = None
    column = scoring.settings.id
    for path, line, row in _rows(context, scoring.field):
        form, problem = _column_types(row), _row_problem(context, scoring, row)
        first = first or form
        if not problem and form != first and scoring.kind != "environment":
            problem = "This row has a different format from the first row."
        if not problem and column and context.inputs.data[scoring.field].columns[column]:
            name = label_of(row.get(column))
            if name is None or name in names:
                problem = (
                    f"This row has the `{column}` of line {names[name]}." if name else f"This row has no `{column}`."
                )
            names[name] = line
        if problem:
            return SCORABLE.fail(problem, **_at(scoring.field, (path, line)))
    return None if first else SCORABLE.fail(f"`{scoring.field}` has no rows.", fix="Add some.", field=scoring.field)


def _column_types(row: Row) -> tuple[Any, ...]:
    return tuple(type(row.get(name)) for name in ("prompt", "completion", "messages", "text"))


def _row_problem(context: ValidationContext, scoring: Scoring, row: Row) -> str | None:
    question, answer = question_and_answer(row)
    turns = question if isinstance(question, list) else []
    if context.spec.prompt and turns and turns[0]["role"] == "system":
        return "This row has a system message of its own, and the spec pins a `prompt`."
    if scoring.generates and question is None and not has_environment(context.contract):
        return f"`{scoring.name}` needs a `prompt` or `messages` to answer, and this row has none."
    if scoring.kind in MATCHERS and answer is None:
        return f"`{scoring.name}` needs a `completion`, a last assistant message or an `answer`, and this row has none."
    own = _row_format([name for name, value in row.items() if value is not None])
    trained = _training_formats(context) if scoring.kind == "loss" else set()
    if trained and own not in trained:
        return "`loss` needs rows in the same format as the training rows."
    if trained and (row.get("images") or row.get("image")) and not _trains_on_images(context):
        return "`loss` would not see this row's images, since no training row has any."
    return None


def _row_format(columns: Collection[str]) -> str | None:
    return next((name for name in ("input_ids", "completion", "messages", "text") if name in columns), None)


def _training_formats(context: ValidationContext) -> set[str | None]:
    parts = (context.inputs.data.get(field) for field in training_fields(context.spec))
    return {_row_format(columns) for part in parts if part for columns, _ in part.shapes}


def _trains_on_images(context: ValidationContext) -> bool:
    parts = (context.inputs.data.get(field) for field in training_fields(context.spec))
    return any(part is None or part.columns["images"] or part.columns["image"] for part in parts)


def _rows(context: ValidationContext, field: str) -> Iterator[Located]:
    return context.inputs.data[field].read()


def _at(field: str, place: Place) -> dict[str, Any]:
    return {"field": field, "file": display_path(place[0]), "line": place[1]}
